{{- $role := list . "node" }}
{{- $own := .Values.node }}
{{- if and (eq $own.vmm "qemu") (not $own.allowEmulation) }}
{{- fail "QEMU's emulator is not a security boundary; to use it all the same, set node.allowEmulation" }}
{{- end }}
{{- range $own.extraEnv }}
{{- if has .name (list "WARREN_DATABASE_URL" "WARREN_CLUSTER_KEY" "WARREN_PREVIOUS_CLUSTER_KEY" "WARREN_ADMIN_KEY") }}
{{- fail (printf "remove %s from node.extraEnv: a node must not have control's keys" .name) }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "warren.metadata" $role | nindent 2 }}
spec:
  updateStrategy:
    type: {{ $own.updateStrategy }}
  # A new version that joins and then fails must stop the update before the next node drains.
  minReadySeconds: 30
  selector:
    matchLabels:
      {{- include "warren.labels" $role | nindent 6 }}
  template:
    metadata:
      {{- include "warren.podMetadata" $role | nindent 6 }}
    spec:
      {{- include "warren.pod" $role | nindent 6 }}
      terminationGracePeriodSeconds: {{ int64 $own.drainSeconds }}
      # VMs die with process 1. This makes that the pod's, so they outlive a crash of the server.
      shareProcessNamespace: true
      containers:
        - {{ include "warren.container" $role | indent 10 | trim }}
          # The kubelet makes the directory open to all, and a server that crashed leaves behind
          # the file that says that it has joined.
          command:
            - sh
            - -ec
            - chmod 700 /var/lib/warren; rm -f /var/lib/warren/server.json; exec warren serve
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            # No list of capabilities opens /dev/kvm, makes /sys/fs/cgroup writable, or lets a
            # mount reach the machine.
            privileged: true
          env:
            # A pod's own name changes, and the node's must stay with its data directory.
            - name: WARREN_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- include "warren.variables" (dict
              "WARREN_JOIN" (printf "%s:7421" (include "warren.name" (list . "control")))
              "WARREN_CLUSTER_LISTEN" "0.0.0.0:7422"
              "WARREN_VMM" $own.vmm
              "WARREN_ALLOW_EMULATION_BEYOND_LOOPBACK" (ternary "true" "" $own.allowEmulation)
              "WARREN_MEMORY_CAPACITY_MIB" $own.memoryCapacityMib
              "WARREN_STANDBY_MEMORY_MIB" $own.standbyMemoryMib
              "WARREN_CACHE_MIB" $own.cacheMib
            ) | trim | nindent 12 }}
            {{- include "warren.env" $role | nindent 12 }}
          ports:
            - name: cluster
              containerPort: 7422
          readinessProbe:
            exec:
              command: [test, -e, /var/lib/warren/server.json]
            periodSeconds: 5
            timeoutSeconds: 3
          # It asks nothing of control, so an outage of that restarts no node.
          livenessProbe:
            tcpSocket:
              port: cluster
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          volumeMounts:
            {{- include "warren.extraCaMount" . | indent 12 }}
            # VMs keep the store's image mounted through a crash of the server. The next server
            # must find that mount, and not mount the image a second time.
            - name: data
              mountPath: /var/lib/warren
              mountPropagation: Bidirectional
            # A container's own /dev lacks the loop device that is made for that image.
            - name: devices
              mountPath: /dev
          # The usual place is in /dev, which is now the machine's.
          terminationMessagePath: /run/termination-log
      volumes:
        {{- include "warren.extraCaVolume" . | indent 8 }}
        - name: data
          hostPath:
            path: {{ $own.dataDir | quote }}
            type: DirectoryOrCreate
        - name: devices
          hostPath:
            path: /dev
            type: Directory
