{{/* In-place resizes are checked against quotas by the scheduler's own pods, which know the usage. */}}
{{- if .Values.embedAdmissionController }}
apiVersion: v1
kind: Service
{{ include "moorage.metadata" (list $ "moorage-resize") }}
spec:
  selector: {{- include "moorage.selector" . | nindent 4 }}
  ports:
    - {name: resize, port: 9090, targetPort: resize}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
{{ include "moorage.clusterMetadata" (list $ "moorage-resize") }}
webhooks:
  - name: resize.moorage.io
    admissionReviewVersions: [v1]
    sideEffects: NoneOnDryRun
    timeoutSeconds: 5
    clientConfig:
      service: {name: moorage-resize, namespace: {{ .Release.Namespace | quote }}, port: 9090, path: /validate-resize}
    # A refused resize leaves the pod running at its old size.
    failurePolicy: Fail
    rules:
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods/resize]}
    matchConditions:
      - name: not-of-kube-scheduler
        expression: object.spec.schedulerName != 'default-scheduler'
      - name: changes-the-size
        expression: object.spec != oldObject.spec
{{- end }}
