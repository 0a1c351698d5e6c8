{{- $image := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) }}
{{- $config := include "kvrack.config" . }}
{{- $diskPaths := include "kvrack.diskPaths" . | fromJsonArray }}
{{- $secrets := include "kvrack.secrets" . | fromJsonArray }}

{{- define "kvrack.folderMounts" -}}
- {name: socket, mountPath: /run/kvrack}
- {name: state, mountPath: /var/lib/kvrack}
{{- /* state_dir remembers each store by its path, so a folder has the same one here as on the node. */}}
{{- range $number, $path := include "kvrack.diskPaths" . | fromJsonArray }}
- {name: disk-{{ $number }}, mountPath: {{ quote $path }}}
{{- end }}
{{- end }}

{{- /* What the containers that run kvrack have in common. */}}
{{- define "kvrack.container" -}}
imagePullPolicy: {{ .Values.image.pullPolicy }}
command: [kvrack]
env:
  - {name: KVRACK_CONFIG, value: /etc/kvrack/kvrack.yaml}
  - {name: KVRACK_LOG, value: {{ quote .Values.logLevel }}}
  - {name: KVRACK_LOG_FORMAT, value: json}
  {{- if (.Values.peers.options).directory }}
  - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  - name: KVRACK_TIERS_PEERS_OPTIONS_ADVERTISE
    value: {{ ternary "[$(POD_IP)]:9471" "$(POD_IP):9471" .Values.ipv6 | quote }}
  {{- end }}
  {{- with .Values.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
resources:
  requests: {cpu: {{ quote .Values.cpuRequest }}, memory: {{ include "kvrack.memory" . }}}
  limits: {memory: {{ include "kvrack.memory" . }}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  {{- include "kvrack.folderMounts" . | nindent 2 }}
  - {name: config, mountPath: /etc/kvrack, readOnly: true}
  {{- range $number, $name := include "kvrack.secrets" . | fromJsonArray }}
  - {name: secret-{{ $number }}, mountPath: /run/secrets/{{ $name }}, readOnly: true}
  {{- end }}
  {{- with .Values.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "kvrack.name" . }}
  labels: {{- include "kvrack.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "kvrack.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # A server locks its socket and its folders, so a second one on the node would never be ready.
      maxSurge: 0
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- include "kvrack.labels" . | nindent 8 }}
        {{- with .Values.peers.secretName }}
        kvrack/fleet: {{ quote . }}
        {{- end }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- $annotations := dict "kubectl.kubernetes.io/default-container" "kvrack" "kvrack/config" $config }}
      {{- if not .Values.monitoring.prometheusOperator }}
      {{- $_ := merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" "9470") }}
      {{- end }}
      annotations: {{- merge $annotations .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "kvrack.placement" . | nindent 6 }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      serviceAccountName: {{ include "kvrack.name" . }}
      enableServiceLinks: false
      # After its flush the server closes its tiers and writes the rest of its log.
      terminationGracePeriodSeconds: {{ add .Values.flushTimeoutSeconds 15 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 9470
        runAsGroup: 9470
        seccompProfile: {{- toYaml .Values.seccompProfile | nindent 10 }}
      initContainers:
        - name: own-folders
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - sh
            - -c
            - |
              {{- .Files.Get "files/own-folders.sh" | trim | nindent 14 }}
            - own-folders
          args:
            - 750:/run/kvrack
            - 700:/var/lib/kvrack
            {{- range $diskPaths }}
            - 700:{{ . }}
            {{- end }}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 64Mi}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts: {{- include "kvrack.folderMounts" . | nindent 12 }}
        {{- if ne .Values.encryption.migrate "none" }}
        - name: migrate
          image: {{ quote $image }}
          {{- include "kvrack.container" . | nindent 10 }}
          args: [migrate{{ if eq .Values.encryption.migrate "erase" }}, --clear{{ end }}]
        {{- end }}
      containers:
        - name: kvrack
          image: {{ quote $image }}
          {{- include "kvrack.container" . | nindent 10 }}
          args: [serve, --flush-timeout, {{ int .Values.flushTimeoutSeconds }}s]
          ports:
            - {name: http, containerPort: 9470}
            {{- if .Values.peers.secretName }}
            - {name: peers, containerPort: 9471}
            {{- end }}
          # /healthz answers before the tiers open, so a long scan fails no probe but that of readiness.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
      volumes:
        - name: socket
          hostPath: {path: {{ quote .Values.socketHostPath }}, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: {{ quote .Values.stateHostPath }}, type: DirectoryOrCreate}
        {{- range $number, $path := $diskPaths }}
        - name: disk-{{ $number }}
          hostPath: {path: {{ quote $path }}, type: DirectoryOrCreate}
        {{- end }}
        # A ConfigMap would change under pods that an upgrade has not reached. One of those that then
        # restarted would meet a config that fits neither its memory limit nor its mounts.
        - name: config
          downwardAPI:
            items:
              - path: kvrack.yaml
                fieldRef: {fieldPath: "metadata.annotations['kvrack/config']"}
        {{- /*
        Only this pod sees these files. A narrower mode would need an fsGroup, which can make the kubelet
        change the owner of every file of an fs tier's volume.
        */}}
        {{- range $number, $name := $secrets }}
        - name: secret-{{ $number }}
          secret: {secretName: {{ quote $name }}, defaultMode: 0444}
        {{- end }}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
