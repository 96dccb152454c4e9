kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
name: warren
nodes:
  - role: control-plane
    # The API's node port in values.yaml. Its keys are public, so it stays on loopback.
    extraPortMappings:
      - listenAddress: 127.0.0.1
        hostPort: 7420
        containerPort: 30420
  # For control, which stays off the machines that run guests.
  - role: worker
  - role: worker
    labels:
      warren-node: "true"
  - role: worker
    labels:
      warren-node: "true"
