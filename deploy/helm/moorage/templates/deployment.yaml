{{ include "moorage.deployment" (list $ "moorage" "scheduler") }}
      volumes:
        - {name: state, emptyDir: {}}
      {{- with .Values.ldapSecret }}
        - {name: ldap, secret: {secretName: {{ . | quote }}}}
      {{- end }}
      containers:
        - name: scheduler
          {{- include "moorage.container" . | nindent 10 }}
            - {name: MOORAGE_STATE_DIR, value: /var/lib/moorage/state}
            {{- with (.Values.history).secret }}
            - name: MOORAGE_HISTORY_URL
              valueFrom: {secretKeyRef: {name: {{ . | quote }}, key: {{ $.Values.history.key | default "url" | quote }}}}
            {{- end }}
          args:
            - serve
            - --kubernetes
            {{- with (.Values.history).days }}
            - --history-days={{ . }}
            {{- end }}
            - --listen={{ .Values.listenAddress }}:9080
            {{- if .Values.insecureNoAuth }}
            - --insecure-no-auth
            {{- else if include "moorage.hostNetwork" . }}
            # Here loopback is the node's, and no longer shows that a caller came through `kubectl port-forward`.
            - --require-token
            {{- end }}
            {{- if .Values.embedAdmissionController }}
            - --resize-webhook={{ .Values.listenAddress }}:9090
            {{- end }}
          ports:
            - {name: http, containerPort: 9080}
            {{- if .Values.embedAdmissionController }}
            - {name: resize, containerPort: 9090}
            {{- end }}
          startupProbe:
            httpGet: {port: http, path: /healthz}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {port: http, path: /healthz}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {port: http, path: /readyz}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/moorage}
          {{- if .Values.ldapSecret }}
            - {name: ldap, mountPath: /run/secrets/ldap, readOnly: true}
          {{- end }}
---
{{ include "moorage.disruptionBudget" (list $ "moorage") }}
---
apiVersion: v1
kind: Service
{{ include "moorage.metadata" (list $ "moorage") }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "moorage.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
    {{- if .Values.enableWebService }}
    - {name: web, port: {{ .Values.service.portWeb }}, targetPort: http}
    {{- end }}
