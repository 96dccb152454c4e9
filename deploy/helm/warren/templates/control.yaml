{{- $role := list . "control" }}
{{- $own := .Values.control }}
{{- $secret := include "warren.secretName" $role }}
{{- $health := dict "path" "/healthz" "port" "api" "scheme" (empty $own.tlsSecret | ternary "HTTP" "HTTPS") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "warren.metadata" $role | nindent 2 }}
spec:
  replicas: {{ $own.replicas }}
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels:
      {{- include "warren.labels" $role | nindent 6 }}
  template:
    metadata:
      {{- include "warren.podMetadata" $role | nindent 6 }}
    spec:
      {{- include "warren.pod" $role | nindent 6 }}
      # The pause before SIGTERM, then the 30 s that operations have to end, and some to spare.
      terminationGracePeriodSeconds: 45
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "warren.labels" $role | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - {{ include "warren.container" $role | indent 10 | trim }}
          args: [serve]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          env:
            {{- include "warren.variables" (dict
              "WARREN_LISTEN" "0.0.0.0:7420"
              "WARREN_CLUSTER_LISTEN" "0.0.0.0:7421"
              "WARREN_OBJECT_STORE" (required "set objectStore.url to s3://BUCKET/PREFIX" .Values.objectStore.url)
              "WARREN_PUBLIC_URL" $own.publicUrl
              "WARREN_DOMAIN" $own.domain
              "WARREN_LEASE_S" $own.leaseSeconds
              "WARREN_OBJECT_RETENTION_S" $own.objectRetentionSeconds
            ) | trim | nindent 12 }}
            {{- if $own.tlsSecret }}
            - name: WARREN_TLS_CERT
              value: /etc/warren/tls/tls.crt
            - name: WARREN_TLS_KEY
              value: /etc/warren/tls/tls.key
            {{- end }}
            {{- include "warren.secretVariable" (list $secret "WARREN_DATABASE_URL" "database-url") | nindent 12 }}
            {{- include "warren.secretVariable" (list $secret "WARREN_CLUSTER_KEY" "cluster-key") | nindent 12 }}
            {{- include "warren.secretVariable" (list $secret "WARREN_PREVIOUS_CLUSTER_KEY" "previous-cluster-key") | nindent 12 }}
            {{- include "warren.secretVariable" (list $secret "WARREN_ADMIN_KEY" "admin-key") | nindent 12 }}
            {{- include "warren.env" $role | nindent 12 }}
          ports:
            - name: api
              containerPort: 7420
            - name: cluster
              containerPort: 7421
          # /healthz needs no database, so an outage of that restarts no replica.
          startupProbe:
            httpGet: {{ toJson $health }}
            periodSeconds: 2
            timeoutSeconds: 2
            # Five minutes, for the schema's migrations.
            failureThreshold: 150
          readinessProbe:
            httpGet: {{ toJson $health }}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {{ toJson $health }}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Services go on sending to a pod for a moment after it is told to stop.
            preStop:
              exec:
                command: [sleep, "5"]
          volumeMounts:
            {{- include "warren.extraCaMount" . | indent 12 }}
            - name: scratch
              mountPath: /var/lib/warren
            {{- if $own.tlsSecret }}
            - name: tls
              mountPath: /etc/warren/tls
              readOnly: true
            {{- end }}
      volumes:
        {{- include "warren.extraCaVolume" . | indent 8 }}
        - name: scratch
          emptyDir:
            sizeLimit: {{ $own.scratchSizeLimit | quote }}
        {{- if $own.tlsSecret }}
        - name: tls
          secret:
            secretName: {{ $own.tlsSecret | quote }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "warren.metadata" $role | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "warren.labels" $role | nindent 6 }}
