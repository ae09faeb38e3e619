{{- if .Values.embedAdmissionController }}
# Pods of its own, so that it stays in service while the scheduler starts, restarts or is not ready.
{{ include "moorage.deployment" (list $ "moorage-webhook" "webhook") }}
      containers:
        - name: webhook
          {{- include "moorage.container" . | nindent 10 }}
          args:
            - webhook
            - {{ .Values.listenAddress | trimAll "[]" | print "--host=" | quote }}
          ports:
            - {name: webhook, containerPort: 9089}
          # The port opens only once the API server answers, and a restart would not make it answer sooner.
          startupProbe:
            httpGet: {port: webhook, scheme: HTTPS, path: /health}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 1800
          livenessProbe:
            httpGet: {port: webhook, scheme: HTTPS, path: /health}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {port: webhook, scheme: HTTPS, path: /health}
            periodSeconds: 5
            timeoutSeconds: 5
          # Keeps answering until the Service has stopped sending requests here.
          lifecycle:
            preStop: {sleep: {seconds: 5}}
          resources: {{ toJson .Values.admissionController.resources }}
---
{{ include "moorage.disruptionBudget" (list $ "moorage-webhook") }}
---
apiVersion: v1
kind: Service
{{ include "moorage.metadata" (list $ "moorage-webhook") }}
spec:
  type: {{ .Values.admissionController.service.type }}
  selector: {app.kubernetes.io/name: moorage-webhook}
  ports:
    - {name: webhook, port: 9089, targetPort: webhook}
---
# The webhook keeps its certificate authorities here.
apiVersion: v1
kind: Secret
{{ include "moorage.metadata" (list $ "moorage-webhook") }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
{{ include "moorage.clusterMetadata" (list $ "moorage-mutations") }}
webhooks:
  - name: mutations.moorage.io
    {{- include "moorage.webhookCall" (list $ "/mutate") | nindent 4 }}
    failurePolicy: {{ .Values.admissionController.failurePolicy }}
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
      - {operations: [CREATE, UPDATE], apiGroups: [batch], apiVersions: [v1], resources: [cronjobs]}
      {{- include "moorage.workloadRules" . | nindent 6 }}
    {{- with .Values.admissionController.exemptNamespaces }}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ toJson . }}}
    {{- end }}
    matchConditions:
      # Our own pods must start without us. The label alone would let anybody opt out.
      - name: not-moorage-itself
        expression: >-
          request.namespace != '{{ .Release.Namespace }}'
          || !(object.metadata.?labels[?'app.kubernetes.io/name'].orValue('') in ['moorage', 'moorage-webhook'])
      - name: not-an-autoscaler-pod
        expression: >-
          request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:{{ .Values.serviceAccount }}'
      # A Deployment whose ReplicaSet came back changed would make another, without end.
      - name: not-a-workload-of-a-controller
        expression: >-
          request.kind.kind == 'Pod' || !{{ include "moorage.byController" . | nindent 10 | trim }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
{{ include "moorage.clusterMetadata" (list $ "moorage-configuration") }}
webhooks:
  - name: configuration.moorage.io
    {{- include "moorage.webhookCall" (list $ "/validate-conf") | nindent 4 }}
    # The edit may be the one that ends an outage, and the scheduler ignores a bad one anyway.
    failurePolicy: Ignore
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: [""], apiVersions: [v1], resources: [configmaps]}
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}
    matchConditions:
      - name: ours
        expression: request.?name.orValue('') in ['yunikorn-configs', 'yunikorn-defaults']
{{- end }}
