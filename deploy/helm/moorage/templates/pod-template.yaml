{{- with .Values.podTemplate }}
# What `moorage run` and `moorage submit` start from, in namespaces that have no such template of their own.
apiVersion: v1
kind: PodTemplate
{{ include "moorage.clusterMetadata" (list $ "moorage") }}
  namespace: kube-public
template: {{ toJson . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "moorage.clusterMetadata" (list $ "moorage-pod-template") }}
  namespace: kube-public
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: moorage-pod-template}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
---
{{- end }}
# Kubernetes' own roles `view`, `edit` and `admin` take this in. They have no right to read pod templates otherwise.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: moorage-pod-template
  labels:
    {{- include "moorage.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [""], resources: [podtemplates], resourceNames: [moorage], verbs: [get]}
