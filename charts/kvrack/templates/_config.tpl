{{/* The server's config. */}}
{{- define "kvrack.config" -}}
{{- $anyAddress := ternary "[::]" "0.0.0.0" .Values.ipv6 -}}
{{- $tiers := list (merge (dict "type" "cpu") .Values.ram) -}}

{{- if .Values.disk.enabled -}}
{{- $disk := omit .Values.disk "enabled" "hostPaths" | deepCopy -}}
{{- $tiers = append $tiers (merge $disk (dict "type" "disk" "options" (dict "path" .Values.disk.hostPaths))) -}}
{{- end -}}

{{- with .Values.peers.secretName -}}
{{- $options := dict "listen" (printf "%s:9471" $anyAddress) "secret_file" (printf "/run/secrets/%s/secret" .) -}}
{{- if not ($.Values.peers.options).directory -}}
{{- /* A pod's first search domain is that of its namespace, whatever the cluster's domain is. */ -}}
{{- $_ := set $options "members" (list (printf "%s-peers:9471" (include "kvrack.name" $))) -}}
{{- end -}}
{{- $peers := omit $.Values.peers "secretName" | deepCopy -}}
{{- $tiers = append $tiers (merge $peers (dict "type" "peers" "options" $options)) -}}
{{- end -}}

state_dir: /var/lib/kvrack
server:
  socket: /run/kvrack/kvrack.sock
  socket_group: 9470
  http: "{{ $anyAddress }}:9470"
pool:
  {{- toYaml .Values.pool | nindent 2 }}
{{- with .Values.encryption.secretName }}
encryption:
  key_files:
    {{- range $.Values.encryption.keys }}
    - /run/secrets/{{ $.Values.encryption.secretName }}/{{ . }}
    {{- end }}
{{- end }}
tiers:
  {{- concat $tiers .Values.sharedTiers | toYaml | nindent 2 }}
{{- end }}
