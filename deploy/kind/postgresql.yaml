# For a throwaway cluster only: the password is public, and the data goes with the pod.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: postgresql
spec:
  strategy:
    type: Recreate
  selector:
    matchLabels: {app: postgresql}
  template:
    metadata:
      labels: {app: postgresql}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: postgresql
          image: postgres:17
          env:
            - {name: POSTGRES_USER, value: warren}
            - {name: POSTGRES_PASSWORD, value: throwaway}
            - {name: POSTGRES_DB, value: warren}
          # Over TCP, since the server that sets the database up listens only on its socket.
          readinessProbe:
            exec:
              command: [pg_isready, --host=127.0.0.1, --username=warren]
            periodSeconds: 2
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
      volumes:
        - {name: data, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: postgresql
spec:
  selector: {app: postgresql}
  ports:
    - port: 5432
