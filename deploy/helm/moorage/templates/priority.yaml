# The Lease is renewed at the priority level of Kubernetes' own elections, so that it never queues behind our binds.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
{{ include "moorage.clusterMetadata" (list $ "moorage-leader-election") }}
spec:
  priorityLevelConfiguration: {name: leader-election}
  matchingPrecedence: 200
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: {{ .Values.serviceAccount | quote }}, namespace: {{ .Release.Namespace | quote }}}
      resourceRules:
        - apiGroups: [coordination.k8s.io]
          resources: [leases]
          verbs: [get, create, update]
          namespaces: [{{ .Release.Namespace | quote }}]
{{- if hasPrefix "system-" (.Values.priorityClassName | default "") }}
---
# Some clusters, such as GKE's, admit a system priority class only in a namespace that has a quota for it.
apiVersion: v1
kind: ResourceQuota
{{ include "moorage.metadata" (list $ "moorage") }}
spec:
  hard: {pods: "1000"}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ .Values.priorityClassName | quote }}]}
{{- end }}
