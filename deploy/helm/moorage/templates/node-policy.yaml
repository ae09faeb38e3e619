# RBAC cannot limit the right to patch nodes to some annotations, so this policy does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "moorage.clusterMetadata" (list $ "moorage-nodes") }}
spec:
  matchConstraints:
    resourceRules:
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [nodes]}
  matchConditions:
    - name: by-moorage
      expression: >-
        request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ .Values.serviceAccount }}'
  variables:
    - name: allowed
      expression: >-
        ['cluster-autoscaler.kubernetes.io/scale-down-disabled', 'karpenter.sh/do-not-disrupt',
        'moorage.io/added-annotations']
    - {name: old, expression: "oldObject.metadata.?annotations.orValue({})"}
    - {name: new, expression: "object.metadata.?annotations.orValue({})"}
  validations:
    - message: Moorage may change only the annotations that protect a node from autoscalers
      expression: >-
        object.spec == oldObject.spec && object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && [variables.old, variables.new].all(annotations, annotations.all(key,
        key in variables.allowed || variables.old[?key] == variables.new[?key]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "moorage.clusterMetadata" (list $ "moorage-nodes") }}
spec:
  policyName: moorage-nodes
  validationActions: [Deny]
