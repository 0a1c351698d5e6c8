{{/* What the other templates share: names, labels and sizes. */}}

{{/* It leaves room for a suffix within the 63 characters of a Service's name. */}}
{{- define "kvrack.name" -}}
{{- if hasPrefix "kvrack" .Release.Name -}}
{{ .Release.Name }}
{{- else -}}
{{- $name := printf "kvrack-%s" .Release.Name -}}
{{- if gt (len $name) 53 -}}
{{ trunc 44 $name }}-{{ sha256sum $name | trunc 8 }}
{{- else -}}
{{ $name }}
{{- end -}}
{{- end -}}
{{- end }}

{{- define "kvrack.selector" -}}
app.kubernetes.io/name: kvrack
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kvrack.labels" -}}
{{ include "kvrack.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Releases of one namespace that name the same Secret are one fleet, so node pools can differ in size. */}}
{{- define "kvrack.fleetSelector" -}}
app.kubernetes.io/name: kvrack
kvrack/fleet: {{ .Values.peers.secretName | quote }}
{{- end }}

{{/* The names of all Secrets that the server reads, as a JSON list. */}}
{{- define "kvrack.secrets" -}}
{{ concat (list .Values.peers.secretName .Values.encryption.secretName) .Values.secrets | compact | uniq | toJson }}
{{- end }}

{{/* The node's folders of the disk tier, as a JSON list. */}}
{{- define "kvrack.diskPaths" -}}
{{ ternary .Values.disk.hostPaths list .Values.disk.enabled | toJson }}
{{- end }}

{{/* Takes the name of a value and its size, and gives MiB, rounded up. */}}
{{- define "kvrack.mebibytes" -}}
{{- $size := last . | toString -}}
{{- if not (regexMatch "^[0-9]{1,9}(\\.[0-9]{1,9})? ?[MGT](iB|i|B)$" $size) -}}
{{- fail (printf "%s: %q is not a size; write one like 512MiB, 64GiB or 1.5TB" (first .) $size) -}}
{{- end -}}
{{- $bytes := float64 (regexFind "^[0-9.]+" $size) -}}
{{- range until (get (dict "M" 2 "G" 3 "T" 4) (regexFind "[MGT]" $size)) -}}
{{- $bytes = mulf $bytes (ternary 1024 1000 (contains "i" $size)) -}}
{{- end -}}
{{ divf $bytes 1048576 | ceil | int64 }}
{{- end }}

{{/*
The pool can grow by four times its staging while clients stall. An entry of the index takes about
500 bytes with its share of the disk's table, so a 1024th of a tier covers chunks of 512 KiB.
*/}}
{{- define "kvrack.memory" -}}
{{- $ram := include "kvrack.mebibytes" (list "ram.capacity" .Values.ram.capacity) -}}
{{- $staging := include "kvrack.mebibytes" (list "pool.staging" .Values.pool.staging) -}}
{{- $overhead := include "kvrack.mebibytes" (list "memoryOverhead" .Values.memoryOverhead) -}}
{{- $disk := 0 -}}
{{- if .Values.disk.enabled -}}
{{- $disk = include "kvrack.mebibytes" (list "disk.capacity" .Values.disk.capacity) -}}
{{- end -}}
{{ add $ram (mul 5 $staging) (div (add $ram $disk) 1024) $overhead }}Mi
{{- end }}

{{/* Where pods may run. The example's engines need the nodes that have a server. */}}
{{- define "kvrack.placement" -}}
{{ pick .Values "nodeSelector" "tolerations" "affinity" "imagePullSecrets" | toYaml }}
{{- end }}
