{{- $control := list . "control" }}
{{- $node := list . "node" }}
{{- if eq (include "warren.secretName" $control) (include "warren.secretName" $node) }}
{{- fail "control and node need separate Secrets: a node must not have control's keys" }}
{{- end }}

{{- if not .Values.control.existingSecret }}
{{- $stored := lookup "v1" "Secret" .Release.Namespace (include "warren.name" $control) | dig "data" "cluster-key" "" }}
{{- if and $stored .Values.secrets.clusterKey (ne $stored (b64enc .Values.secrets.clusterKey)) (ne $stored (b64enc .Values.secrets.previousClusterKey)) }}
{{- fail (printf "secrets.clusterKey differs from the one in the Secret %s; to change it, give that one as secrets.previousClusterKey; to start again on an empty database, delete that Secret" (include "warren.name" $control)) }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "warren.metadata" $control | nindent 2 }}
  annotations:
    # The database outlives the release, and is useless without the cluster key.
    helm.sh/resource-policy: keep
data:
  {{- include "warren.secretData" $control | trim | nindent 2 }}
{{- end }}

{{- if not .Values.node.existingSecret }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "warren.metadata" $node | nindent 2 }}
data:
  {{- include "warren.secretData" $node | trim | nindent 2 }}
{{- end }}
