image:
  # Required: where you pushed the image that deploy/Dockerfile builds.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

objectStore:
  # Required: s3://BUCKET/PREFIX
  url: ""
  region: ""
  # For a store other than Amazon's. An http:// endpoint also turns on AWS_ALLOW_HTTP.
  endpoint: ""

# Each role gets a Secret with only its share of these, unless it has an existingSecret. The chart
# generates none of them, since a chart that is rendered again would generate others.
secrets:
  # Required, for control: postgres://USER:PASSWORD@HOST/DATABASE
  databaseUrl: ""
  # Required, for control: 32 characters or more. Losing it loses every sandbox.
  clusterKey: ""
  # To change clusterKey, give the old one here for one upgrade.
  previousClusterKey: ""
  # Required, for control: the first API key, e2b_ and 40 hex digits.
  adminKey: ""
  # Required, for both roles: 32 characters or more.
  joinToken: ""
  # For both roles. With web identity, leave these empty and set serviceAccountAnnotations.
  awsAccessKeyId: ""
  awsSecretAccessKey: ""

# Certificate authorities that both roles trust besides the public ones: for the database, the object
# store, registries, and the hosts that sandboxes reach through the gateway. Set one of the two.
extraCa:
  # In PEM, as from --set-file extraCa.certificates=ca.crt
  certificates: ""
  # A ConfigMap whose every key holds PEM. It is read when a pod starts.
  existingConfigMap: ""

# Internal addresses or ranges that Warren may reach for its users all the same.
allowInternal: []

log:
  format: json
  level: info

control:
  replicas: 2
  # A Secret with database-url, cluster-key, admin-key and join-token, and if need be
  # aws-access-key-id and aws-secret-access-key.
  existingSecret: ""
  # The URL by which clients reach the API.
  publicUrl: ""
  # Exposed ports are served at PORT-ID.DOMAIN.
  domain: ""
  # A kubernetes.io/tls Secret, to serve HTTPS with. It is read when a pod starts.
  tlsSecret: ""
  # The server's own defaults if null.
  leaseSeconds: null
  objectRetentionSeconds: null
  # Image layers are downloaded here during builds. A pod that passes the limit is evicted.
  scratchSizeLimit: 20Gi
  service:
    type: ClusterIP
    port: 7420
    nodePort: null
    annotations: {}
  resources:
    requests:
      cpu: 250m
      memory: 256Mi
  nodeSelector: {}
  tolerations: []
  # Root on a machine can read the secrets of its pods, so control stays off those that run guests.
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions:
              - key: warren-node
                operator: DoesNotExist
  priorityClassName: ""
  serviceAccountAnnotations: {}
  extraEnv: []

node:
  # A Secret with join-token, and if need be aws-access-key-id and aws-secret-access-key.
  existingSecret: ""
  # firecracker, qemu or auto. With firecracker, a broken KVM is an error.
  vmm: firecracker
  # Lets a node run on QEMU, whose emulator is not a security boundary.
  allowEmulation: false
  # On the machine. XFS or btrfs is best, and it must not be mounted noexec.
  dataDir: /var/lib/warren-node
  # The server's own defaults if null.
  memoryCapacityMib: null
  standbyMemoryMib: null
  cacheMib: null
  # How long a pod that is told to stop has to move its sandboxes. Then its VMs are killed.
  drainSeconds: 900
  # RollingUpdate drains one node at a time. With OnDelete, you choose when.
  updateStrategy: RollingUpdate
  # For the server alone: VMs have cgroups outside the pod's, which Kubernetes does not count.
  resources:
    requests:
      cpu: 500m
      memory: 512Mi
  # The pod is privileged, so it runs only on machines that were labelled for it.
  nodeSelector:
    warren-node: "true"
  tolerations:
    - key: warren-node
      operator: Exists
  affinity: {}
  # In any other class, a machine that runs out of memory kills the server before it kills a VM.
  priorityClassName: system-node-critical
  serviceAccountAnnotations: {}
  extraEnv: []

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach the API. Anyone may if it is empty.
  apiFrom: []
