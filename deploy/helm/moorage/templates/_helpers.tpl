{{/* Names are fixed: a cluster has one Moorage, and its processes look these objects up. */}}

{{- define "moorage.selector" -}}
app.kubernetes.io/name: moorage
{{- end }}

{{- define "moorage.labels" -}}
{{ include "moorage.selector" . }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* Takes (list $ NAME). */}}
{{- define "moorage.clusterMetadata" -}}
metadata:
  name: {{ last . | quote }}
  labels: {{- include "moorage.labels" (first .) | nindent 4 }}
{{- end }}

{{- define "moorage.metadata" -}}
{{ include "moorage.clusterMetadata" . }}
  namespace: {{ (first .).Release.Namespace | quote }}
{{- end }}

{{- define "moorage.hostNetwork" -}}
{{- if or .Values.hostNetwork (and .Values.embedAdmissionController .Values.admissionController.hostNetwork) }}true{{ end }}
{{- end }}

{{/* Takes (list $ NAME CONTAINER). A Deployment, up to the fields of its pod that the caller adds. */}}
{{- define "moorage.deployment" -}}
{{- $ := first . }}
{{- $name := index . 1 }}
{{- $container := last . }}
{{- $hostNetwork := include "moorage.hostNetwork" $ -}}
apiVersion: apps/v1
kind: Deployment
{{ include "moorage.metadata" (list $ $name) }}
spec:
  replicas: {{ $.Values.replicaCount }}
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
  {{- if $hostNetwork }}
  # A new pod cannot start beside the old one that holds its ports.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- end }}
  template:
    metadata:
      labels: {{- merge (dict "app.kubernetes.io/name" $name) (include "moorage.labels" $ | fromYaml) $.Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict "kubectl.kubernetes.io/default-container" $container) $.Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ $.Values.serviceAccount | quote }}
      {{- if $hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- range $field := list "affinity" "imagePullSecrets" "nodeSelector" "priorityClassName" "tolerations" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: {{ $name }}}
      # Services would otherwise become MOORAGE_* variables, which are the command's own.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Takes (list $ NAME). */}}
{{- define "moorage.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "moorage.metadata" . }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: {{ last . }}}
{{- end }}

{{/* It ends with env, so that a container can add to that. */}}
{{- define "moorage.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  readOnlyRootFilesystem: true
env:
  - name: NAMESPACE
    valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
  - name: POD_NAME
    valueFrom: {fieldRef: {fieldPath: metadata.name}}
{{- end }}

{{/* Takes (list $ PATH). The webhook writes caBundle itself. */}}
{{- define "moorage.webhookCall" -}}
admissionReviewVersions: [v1]
sideEffects: None
timeoutSeconds: 5
clientConfig:
  service:
    name: moorage-webhook
    namespace: {{ (first .).Release.Namespace | quote }}
    port: 9089
    path: {{ last . }}
{{- end }}

{{/* CEL: the requester is one of Kubernetes' own controllers. */}}
{{- define "moorage.byController" -}}
(request.userInfo.username.startsWith('system:serviceaccount:kube-system:')
|| request.userInfo.username == 'system:kube-controller-manager')
{{- end }}

{{- define "moorage.workloadRules" -}}
- {operations: [CREATE, UPDATE], apiGroups: [""], apiVersions: [v1], resources: [replicationcontrollers]}
- {operations: [CREATE, UPDATE], apiGroups: [batch], apiVersions: [v1], resources: [jobs]}
- operations: [CREATE, UPDATE]
  apiGroups: [apps]
  apiVersions: [v1]
  resources: [daemonsets, deployments, replicasets, statefulsets]
{{- end }}
