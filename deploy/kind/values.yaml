# For a throwaway cluster only: anyone can read these keys.
image:
  repository: warren
  tag: kind
  pullPolicy: Never

objectStore:
  url: s3://warren/kind
  region: us-east-1
  endpoint: http://seaweedfs:8333

secrets:
  databaseUrl: postgres://warren:throwaway@postgresql/warren
  clusterKey: throwaway-cluster-key-for-kind-only
  adminKey: e2b_0000000000000000000000000000000000000000
  joinToken: throwaway-join-token-for-kind-only
  awsAccessKeyId: warren
  awsSecretAccessKey: throwaway

log:
  format: text

control:
  publicUrl: http://localhost:7420
  service:
    type: NodePort
    nodePort: 30420

node:
  vmm: auto
  allowEmulation: true
  # Both nodes see all of one machine's memory, and would each count on it.
  memoryCapacityMib: 4096
  standbyMemoryMib: 0
