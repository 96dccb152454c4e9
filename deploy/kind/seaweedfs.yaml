# For a throwaway cluster only: the key is public, and the data goes with the pod.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: seaweedfs
spec:
  strategy:
    type: Recreate
  selector:
    matchLabels: {app: seaweedfs}
  template:
    metadata:
      labels: {app: seaweedfs}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: seaweedfs
          image: chrislusf/seaweedfs:4.18
          # The master, the filer and the volumes ask for no key, so they stay on loopback.
          command:
            - weed
            - server
            - -dir=/data
            - -ip=127.0.0.1
            - -ip.bind=127.0.0.1
            - -master.volumeSizeLimitMB=1024
            - -volume.max=0
            - -s3
            - -s3.ip.bind=0.0.0.0
          env:
            - {name: AWS_ACCESS_KEY_ID, value: warren}
            - {name: AWS_SECRET_ACCESS_KEY, value: throwaway}
          # Makes the bucket, and passes once it is there.
          startupProbe:
            exec:
              command:
                - sh
                - -c
                - >-
                  ask() { echo "$*" | timeout 10 weed shell -master=127.0.0.1:9333; };
                  ask s3.bucket.create -name warren;
                  ask s3.bucket.list | grep -qw warren
            periodSeconds: 5
            timeoutSeconds: 25
            failureThreshold: 24
          readinessProbe:
            httpGet: {path: /healthz, port: 8333}
            periodSeconds: 2
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - {name: data, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: seaweedfs
spec:
  selector: {app: seaweedfs}
  ports:
    - port: 8333
