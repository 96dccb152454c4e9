{{/* What control and nodes have in common. Each of these takes (list $ ROLE), unless it says. */}}

{{- define "warren.name" -}}
{{- $top := first . -}}
{{ $top.Release.Name }}-{{ last . }}
{{- end }}

{{/* Without a version, so that a new chart replaces no pod that it leaves as it was. */}}
{{- define "warren.labels" -}}
{{- $top := first . -}}
app.kubernetes.io/name: warren
app.kubernetes.io/instance: {{ $top.Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "warren.metadata" -}}
{{- $top := first . -}}
name: {{ include "warren.name" . }}
namespace: {{ $top.Release.Namespace | quote }}
labels:
  {{- include "warren.labels" . | nindent 2 }}
{{- end }}

{{- define "warren.secretName" -}}
{{ (get (first .).Values (last .)).existingSecret | default (include "warren.name" .) }}
{{- end }}

{{/* The data of the Secret that the chart makes for a role. */}}
{{- define "warren.secretData" -}}
{{- $role := last . -}}
{{- $secrets := (first .).Values.secrets -}}
{{- $needed := dict "join-token" "joinToken" -}}
{{- if eq $role "control" -}}
{{- $needed = merge $needed (dict "database-url" "databaseUrl" "cluster-key" "clusterKey" "admin-key" "adminKey") -}}
{{- end -}}
{{- range $key, $name := $needed }}
{{ $key }}: {{ get $secrets $name | required (printf "set secrets.%s, or %s.existingSecret" $name $role) | b64enc | quote }}
{{- end }}
{{- if and (eq $role "control") $secrets.previousClusterKey }}
previous-cluster-key: {{ $secrets.previousClusterKey | b64enc | quote }}
{{- end }}
{{- if or $secrets.awsAccessKeyId $secrets.awsSecretAccessKey }}
aws-access-key-id: {{ $secrets.awsAccessKeyId | required "set secrets.awsAccessKeyId too" | b64enc | quote }}
aws-secret-access-key: {{ $secrets.awsSecretAccessKey | required "set secrets.awsSecretAccessKey too" | b64enc | quote }}
{{- end }}
{{- end }}

{{- define "warren.podMetadata" -}}
{{- $values := (first .).Values -}}
{{- $annotations := dict -}}
{{- /* A pod reads these only as it starts, so a change must replace it. */}}
{{- if not (get $values (last .)).existingSecret }}
{{- $_ := set $annotations "checksum/secret" (include "warren.secretData" . | sha256sum) }}
{{- end }}
{{- with $values.extraCa.certificates }}
{{- $_ := set $annotations "checksum/extra-ca" (sha256sum .) }}
{{- end }}
{{- /* Kubernetes cannot see VMs, so to an autoscaler a node's machine looks empty. */}}
{{- if eq (last .) "node" }}
{{- $_ := set $annotations "karpenter.sh/do-not-disrupt" "true" }}
{{- $_ := set $annotations "cluster-autoscaler.kubernetes.io/safe-to-evict" "false" }}
{{- /* If the machine is removed all the same, the pod is at least told, and starts to drain. */}}
{{- $_ := set $annotations "cluster-autoscaler.kubernetes.io/enable-ds-eviction" "true" }}
{{- end -}}
labels:
  {{- include "warren.labels" . | nindent 2 }}
{{- with $annotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Takes $. The name of the ConfigMap that holds the extra CAs, or nothing. */}}
{{- define "warren.extraCa" -}}
{{- $own := .Values.extraCa -}}
{{- if and $own.certificates $own.existingConfigMap }}
{{- fail "set extraCa.certificates or extraCa.existingConfigMap, not both" }}
{{- else if $own.certificates }}
{{- include "warren.name" (list . "extra-ca") }}
{{- else }}
{{- $own.existingConfigMap }}
{{- end }}
{{- end }}

{{/* Takes $. */}}
{{- define "warren.extraCaMount" -}}
{{- if include "warren.extraCa" . }}
- name: extra-ca
  mountPath: /etc/warren/extra-ca
  readOnly: true
{{- end }}
{{- end }}

{{/* Takes $. */}}
{{- define "warren.extraCaVolume" -}}
{{- with include "warren.extraCa" . }}
- name: extra-ca
  configMap:
    name: {{ quote . }}
{{- end }}
{{- end }}

{{- define "warren.pod" -}}
{{- $values := (first .).Values -}}
{{- $own := get $values (last .) -}}
serviceAccountName: {{ include "warren.name" . }}
automountServiceAccountToken: false
# A Service whose name begins with "warren" would add WARREN_* variables.
enableServiceLinks: false
nodeSelector:
  {{- merge (dict "kubernetes.io/os" "linux" "kubernetes.io/arch" "amd64") ($own.nodeSelector | default dict) | toYaml | nindent 2 }}
{{- range $field := list "tolerations" "affinity" "priorityClassName" }}
{{- with get $own $field }}
{{ dict $field . | toYaml }}
{{- end }}
{{- end }}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "warren.container" -}}
{{- $top := first . -}}
{{- $image := $top.Values.image -}}
name: {{ last . }}
image: "{{ required "set image.repository to where you pushed the image of deploy/Dockerfile" $image.repository }}:{{ $image.tag | default $top.Chart.AppVersion }}"
imagePullPolicy: {{ $image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
resources:
  {{- (get $top.Values (last .)).resources | toYaml | nindent 2 }}
{{- end }}

{{/* Takes a dict of variables, and leaves out the unset ones. 0 is a setting. */}}
{{- define "warren.variables" -}}
{{- range $name, $value := . }}
{{- if not (or (kindIs "invalid" $value) (eq (toString $value) "")) }}
- name: {{ $name }}
  {{- /* Helm reads numbers as floats, and would write a large one with an exponent. */}}
  value: {{ kindIs "float64" $value | ternary (int64 $value) $value | quote }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes (list SECRET VARIABLE KEY). */}}
{{- define "warren.secretVariable" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef:
      name: {{ first . | quote }}
      key: {{ last . }}
      optional: {{ regexMatch "^(aws|previous)-" (last .) }}
{{- end }}

{{- define "warren.env" -}}
{{- $values := (first .).Values -}}
{{- $secret := include "warren.secretName" . -}}
{{ include "warren.variables" (dict
  "WARREN_ROLE" (last .)
  "WARREN_DATA_DIR" "/var/lib/warren"
  "WARREN_ALLOW_INTERNAL" (join "," $values.allowInternal)
  "WARREN_LOG_FORMAT" $values.log.format
  "WARREN_LOG_LEVEL" $values.log.level
  "SSL_CERT_DIR" (include "warren.extraCa" (first .) | empty | ternary "" "/etc/ssl/certs:/etc/warren/extra-ca")
  "AWS_REGION" $values.objectStore.region
  "AWS_ENDPOINT" $values.objectStore.endpoint
  "AWS_ALLOW_HTTP" (hasPrefix "http://" $values.objectStore.endpoint | ternary "true" "")
) | trim }}
{{ include "warren.secretVariable" (list $secret "WARREN_JOIN_TOKEN" "join-token") }}
{{ include "warren.secretVariable" (list $secret "AWS_ACCESS_KEY_ID" "aws-access-key-id") }}
{{ include "warren.secretVariable" (list $secret "AWS_SECRET_ACCESS_KEY" "aws-secret-access-key") }}
{{- with (get $values (last .)).extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}
