{{ include "moorage.deployment" (list $ "moorage" "scheduler") }}
      {{- with .Values.ldapSecret }}
      volumes:
        - {name: ldap, secret: {secretName: {{ . | quote }}}}
      {{- end }}
      containers:
        - name: scheduler
          {{- include "moorage.container" . | nindent 10 }}
          args:
            - serve
            - --kubernetes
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
          {{- if .Values.ldapSecret }}
          volumeMounts:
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
