{{/*
Validates user.info. The scheduler trusts that annotation only while this object exists.

It fails closed, in every namespace and whatever the labels. An outage still stops no ordinary work, because the API
server settles the ordinary cases itself, by the match conditions: nothing written, one's own identity, or a copy made
by a controller. Only the rest is sent to the webhook, which knows who else is trusted.
*/}}

{{/* CEL: the annotation, as an optional, in the metadata at this path. */}}
{{- define "moorage.userInfo" -}}
{{ . }}.?metadata.?annotations[?'yunikorn.apache.org/user.info']
{{- end }}

{{/* Takes (list $ PATH), where PATH leads from an object to its pod or template. */}}
{{- define "moorage.identityCheck" -}}
{{- $new := include "moorage.userInfo" (print "object" (last .)) -}}
{{- $old := include "moorage.userInfo" (print "oldObject" (last .)) -}}
{{ include "moorage.webhookCall" (list (first .) "/validate-identity") }}
failurePolicy: Fail
matchConditions:
  - name: writes-an-identity
    expression: >-
      oldObject == null ? {{ $new }}.hasValue() : {{ $new }} != {{ $old }}
      {{- if last . }} && {{ $new }}.hasValue(){{ end }}
  # The text that is built here is the one that the webhook stamps.
  - name: not-plainly-allowed
    expression: >-
      request.kind.kind == 'Binding' || request.kind.kind == 'Pod' && oldObject != null
      || !{{ include "moorage.byController" . | nindent 6 | trim }}
      && {{ $new }}.orValue('') != '{"user":' + strings.quote(request.userInfo.username) + ',"groups":['
      + request.userInfo.?groups.orValue([]).map(group, strings.quote(group)).join(',') + ']}'
{{- end }}

{{- if .Values.embedAdmissionController }}
{{- $registration := "admissionregistration.k8s.io/v1" }}
{{- $trustOlderPods := .Values.admissionController.trustOlderPods }}
{{- if kindIs "invalid" $trustOlderPods }}
{{- $installed := lookup $registration "ValidatingWebhookConfiguration" "" "moorage-identity" }}
{{- if $installed }}
{{- $trustOlderPods = dig "metadata" "annotations" "moorage.io/trusts-older-pods" "" $installed }}
{{- else }}
{{- $trustOlderPods = lookup $registration "MutatingWebhookConfiguration" "" "yunikorn-admission-controller-mutations" | empty | not }}
{{- end }}
{{- end }}
apiVersion: {{ $registration }}
kind: ValidatingWebhookConfiguration
{{ include "moorage.clusterMetadata" (list $ "moorage-identity") }}
  annotations:
    moorage.io/trusts-older-pods: {{ $trustOlderPods | quote }}
webhooks:
  - name: pods.identity.moorage.io
    {{- include "moorage.identityCheck" (list $ "") | nindent 4 }}
    rules:
      # A status update can change annotations too, and a binding copies its own to the pod.
      - operations: [CREATE, UPDATE]
        apiGroups: [""]
        apiVersions: [v1]
        resources: [pods, pods/status, pods/binding, bindings]
  - name: workloads.identity.moorage.io
    {{- include "moorage.identityCheck" (list $ ".?spec.?template") | nindent 4 }}
    rules: {{- include "moorage.workloadRules" . | nindent 6 }}
  - name: cronjobs.identity.moorage.io
    {{- include "moorage.identityCheck" (list $ ".?spec.?jobTemplate.?spec.?template") | nindent 4 }}
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: [batch], apiVersions: [v1], resources: [cronjobs]}
  # A StatefulSet makes pods from the templates in its revisions.
  - name: revisions.identity.moorage.io
    {{- include "moorage.identityCheck" (list $ ".?data.?spec.?template") | nindent 4 }}
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: [apps], apiVersions: [v1], resources: [controllerrevisions]}
{{- end }}
