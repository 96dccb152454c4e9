{{- range $role := list "control" "node" }}
---
# It has no rights in Kubernetes. It is there to be given an identity at the object store.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "warren.metadata" (list $ $role) | nindent 2 }}
  {{- with (get $.Values $role).serviceAccountAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: false
{{- end }}
