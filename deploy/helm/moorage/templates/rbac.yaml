apiVersion: v1
kind: ServiceAccount
{{ include "moorage.metadata" (list $ .Values.serviceAccount) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "moorage.clusterMetadata" (list $ "moorage") }}
rules:
  # The cluster to be scheduled.
  - {apiGroups: [""], resources: [namespaces, nodes, pods], verbs: [get, list, watch]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  # Binding, explaining, preempting, and the pods that show gangs to autoscalers.
  - {apiGroups: [""], resources: [pods/binding], verbs: [create]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [create, delete]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
  # Protecting held nodes from autoscalers. node-policy.yaml limits this to three annotations.
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  # Gangs: PodGroups with the status that their controllers wait for, the owners of pods, and Kueue's levels.
  - {apiGroups: [scheduling.k8s.io, scheduling.x-k8s.io], resources: [podgroups], verbs: [get, list, watch]}
  - {apiGroups: [scheduling.k8s.io], resources: [podgroups/status], verbs: [patch]}
  - {apiGroups: [scheduling.volcano.sh], resources: [podgroups], verbs: [get, list, watch, patch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get, list, watch]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get, list, watch]}
  - {apiGroups: [kubeflow.org], resources: [mpijobs], verbs: [get, list, watch]}
  - {apiGroups: [kueue.x-k8s.io], resources: [topologies], verbs: [list, watch]}
  # Volumes.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [get, list, watch, patch]
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers, csinodes, csistoragecapacities, storageclasses, volumeattachments]
    verbs: [list, watch]
  # Devices.
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses, devicetaintrules, resourceclaimtemplates, resourceslices], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list, watch, create, patch, update, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims/binding, resourceclaims/status], verbs: [patch, update]}
  - {apiGroups: [topology.node.k8s.io], resources: [noderesourcetopologies], verbs: [list, watch]}
  # The tokens of those who call our HTTP API.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  # Whether identities are validated.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    resourceNames: [moorage-identity]
    verbs: [list, watch]
  {{- if .Values.embedAdmissionController }}
  # Publishing the webhook's certificate authorities.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [moorage-configuration, moorage-identity, moorage-mutations, moorage-resize]
    verbs: [list, watch, patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "moorage.metadata" (list $ "moorage") }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [yunikorn-configs, yunikorn-defaults]
    verbs: [list, watch]
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [moorage, moorage-memory]
    verbs: [get, update]
  {{- if .Values.embedAdmissionController }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [moorage-webhook], verbs: [list, watch, create, patch]}
  {{- end }}
{{- range $kind := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
{{ include (eq $kind "Role" | ternary "moorage.metadata" "moorage.clusterMetadata") (list $ "moorage") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: moorage}
subjects:
  - {kind: ServiceAccount, name: {{ $.Values.serviceAccount | quote }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
