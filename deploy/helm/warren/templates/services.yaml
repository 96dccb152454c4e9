{{- $role := list . "control" }}
{{- $service := .Values.control.service }}
apiVersion: v1
kind: Service
metadata:
  {{- include "warren.metadata" (list . "api") | nindent 2 }}
  {{- with $service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $service.type }}
  selector:
    {{- include "warren.labels" $role | nindent 4 }}
  ports:
    - name: api
      port: {{ $service.port }}
      targetPort: api
      {{- with $service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
---
# Where nodes join. It is apart from the API's, so that publishing that does not publish this.
apiVersion: v1
kind: Service
metadata:
  {{- include "warren.metadata" $role | nindent 2 }}
spec:
  selector:
    {{- include "warren.labels" $role | nindent 4 }}
  ports:
    - name: cluster
      port: 7421
      targetPort: cluster
