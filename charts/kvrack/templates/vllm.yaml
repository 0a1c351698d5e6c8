{{- if .Values.vllm.enabled }}
{{- $labels := dict "app.kubernetes.io/name" "vllm" "app.kubernetes.io/instance" .Release.Name }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "kvrack.name" . }}-vllm
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  replicas: {{ int .Values.vllm.replicas }}
  selector:
    matchLabels: {{- toYaml $labels | nindent 6 }}
  # A new pod may need the GPU of the one that it replaces.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {{- toYaml $labels | nindent 8 }}
    spec:
      {{- include "kvrack.placement" . | nindent 6 }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        # The user that vLLM's image has for this.
        runAsNonRoot: true
        runAsUser: 2000
        runAsGroup: 0
        # The group of kvrack's socket.
        supplementalGroups: [9470]
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # Without a server, the engine would load its weights and then stop.
        - name: wait-for-kvrack
          image: {{ quote .Values.vllm.image }}
          command: [sh, -c, "trap 'exit 1' TERM; until kvrack status --socket /run/kvrack/kvrack.sock; do sleep 2; done"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: kvrack, mountPath: /run/kvrack, readOnly: true}
      containers:
        - name: vllm
          image: {{ quote .Values.vllm.image }}
          command: [vllm, serve]
          args:
            - {{ quote .Values.vllm.model }}
            - "--host={{ ternary "::" "0.0.0.0" .Values.ipv6 }}"
            - --enable-prompt-tokens-details
            - --kv-transfer-config
            - '{"kv_connector": "KvrackConnector", "kv_role": "kv_both", "kv_connector_extra_config": {"socket": "/run/kvrack/kvrack.sock"}}'
            {{- range .Values.vllm.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: HOME, value: /home/vllm}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            {{- with .Values.vllm.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          resources: {{- toYaml .Values.vllm.resources | nindent 12 }}
          # The first start downloads the model.
          startupProbe:
            httpGet: {path: /health, port: http}
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: kvrack, mountPath: /run/kvrack, readOnly: true}
            - {name: home, mountPath: /home/vllm}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: kvrack
          hostPath: {path: {{ quote .Values.socketHostPath }}, type: Directory}
        - name: home
          emptyDir: {}
        # For vLLM's own processes. kvrack does not use it.
        - name: shm
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kvrack.name" . }}-vllm
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector: {{- toYaml $labels | nindent 4 }}
  ports:
    - {name: http, port: 8000}
{{- end }}
