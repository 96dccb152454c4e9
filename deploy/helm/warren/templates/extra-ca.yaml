{{- with .Values.extraCa.certificates }}
{{- if contains "PRIVATE KEY" . }}
{{- fail "extraCa.certificates holds a private key; give only the certificates" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "warren.metadata" (list $ "extra-ca") | nindent 2 }}
data:
  ca.crt: {{ quote . }}
{{- end }}
