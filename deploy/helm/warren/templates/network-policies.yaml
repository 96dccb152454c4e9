{{- if .Values.networkPolicy.enabled }}
{{- $control := list . "control" }}
{{- $node := list . "node" }}
# Egress stays open: control pulls from any registry, and nodes dial out for their sandboxes.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warren.metadata" $control | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "warren.labels" $control | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 7420
      {{- with .Values.networkPolicy.apiFrom }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    - ports:
        - port: 7421
      from:
        - podSelector:
            matchLabels:
              {{- include "warren.labels" $node | nindent 14 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warren.metadata" $node | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "warren.labels" $node | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 7422
      from:
        - podSelector:
            matchLabels:
              {{- include "warren.labels" $control | nindent 14 }}
{{- end }}
