# One server on each node. Engines reach it through the node's /run/kvrack, in group 9470.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kvrack
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: kvrack}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kvrack}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9470"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30    # the last flush may take 25 s
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet makes a host's folders for root, and fsGroup does not apply to them.
        - name: own-folders
          image: kvrack
          command: [chown, "9470:9470", /run/kvrack, /var/lib/kvrack, /var/cache/kvrack]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: socket, mountPath: /run/kvrack}
            - {name: state, mountPath: /var/lib/kvrack}
            - {name: chunks, mountPath: /var/cache/kvrack}
      containers:
        - name: kvrack
          image: kvrack
          ports:
            - {name: http, containerPort: 9470}
          resources:
            # The pool, and 1 GiB for the index and the rest.
            requests: {cpu: "1", memory: 5376Mi}
            limits: {memory: 5376Mi}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/kvrack, readOnly: true}
            - {name: socket, mountPath: /run/kvrack}
            - {name: state, mountPath: /var/lib/kvrack}
            - {name: chunks, mountPath: /var/cache/kvrack}
      volumes:
        - name: config
          configMap: {name: kvrack}
        - name: socket
          hostPath: {path: /run/kvrack, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/kvrack, type: DirectoryOrCreate}
        - name: chunks
          hostPath: {path: /var/cache/kvrack, type: DirectoryOrCreate}
