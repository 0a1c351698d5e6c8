{{- /* The mistakes that values.schema.json cannot see, or cannot explain. It renders nothing. */ -}}

{{- if not .Values.image.repository -}}
{{- fail "image.repository: it is missing; build examples/deploy/Dockerfile, push the image, and name it here" -}}
{{- else if regexMatch ":[^/]*$" .Values.image.repository -}}
{{- fail "image.repository: it ends in a tag; give that as image.tag" -}}
{{- end -}}

{{- if and .Values.vllm.enabled (not .Values.vllm.image) -}}
{{- fail "vllm.image: it is missing; build examples/deploy/vllm.Dockerfile, push the image, and name it here" -}}
{{- end -}}

{{- range $name, $size := dict "ram.capacity" .Values.ram.capacity "pool.staging" .Values.pool.staging "disk.capacity" .Values.disk.capacity -}}
{{- if eq "0" (include "kvrack.mebibytes" (list $name $size)) -}}
{{- fail (printf "%s: it is 0; give a size such as 256MiB or 64GiB" $name) -}}
{{- end -}}
{{- end -}}
{{- if lt (include "kvrack.mebibytes" (list "memoryOverhead" .Values.memoryOverhead) | int64) 256 -}}
{{- fail "memoryOverhead: it leaves the server too little beside its pool; give at least 256MiB" -}}
{{- end -}}

{{- if and (not .Values.peers.secretName) (omit .Values.peers "secretName") -}}
{{- fail "peers.secretName: it is missing, so the other values of peers would have no effect; name a Secret with the key `secret`" -}}
{{- end -}}
{{- if and (not .Values.encryption.secretName) (ne (toJson .Values.encryption.keys) `["key"]`) -}}
{{- fail "encryption.secretName: it is missing, so nothing would be encrypted; name the Secret that has encryption.keys" -}}
{{- end -}}
{{- if and (not .Values.encryption.secretName) (eq .Values.encryption.migrate "convert") -}}
{{- fail "encryption.migrate: convert needs encryption.secretName; to turn encryption off, use erase" -}}
{{- end -}}

{{- $folders := concat (list .Values.socketHostPath .Values.stateHostPath) (include "kvrack.diskPaths" . | fromJsonArray) -}}
{{- range $position, $folder := $folders -}}
{{- if not (and (regexMatch "^(/[A-Za-z0-9_.+@-]+){2,}$" $folder) (eq $folder (clean $folder))) -}}
{{- fail (printf "%q cannot be a folder of kvrack's on the node; give a full path at least two levels deep, with no final slash, such as /mnt/nvme/kvrack" $folder) -}}
{{- end -}}
{{- range slice $folders 0 $position -}}
{{- if or (hasPrefix (print . "/") (print $folder "/")) (hasPrefix (print $folder "/") (print . "/")) -}}
{{- fail (printf "%s and %s overlap; give socketHostPath, stateHostPath and each of disk.hostPaths a folder of its own" . $folder) -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{- /* These become part of the config, which anyone who may list pods can read. No message repeats what they hold. */ -}}
{{- $secrets := include "kvrack.secrets" . | fromJsonArray -}}
{{- range $name, $value := pick .Values "peers" "sharedTiers" -}}
{{- $text := toRawJson $value -}}
{{- with regexFind `"(password|access.key.id|secret.access.key|session.token)":` (lower $text) | trimAll `":` -}}
{{- fail (printf "%s: %s would be readable in the pod's config; put it in a Secret, list that in `secrets`, and give %s_file: /run/secrets/SECRET/ENTRY" $name . .) -}}
{{- end -}}
{{- if regexMatch `://[^"]*(@|[?&]pass)` (lower $text) -}}
{{- fail (printf "%s: the login in a URL would be readable in the pod's config; put the password in a Secret, list that in `secrets`, and give username and password_file: /run/secrets/SECRET/ENTRY" $name) -}}
{{- end -}}
{{- range regexFindAll `"/run/secrets/[^/"]+` $text -1 -}}
{{- if not (has (base .) $secrets) -}}
{{- fail (printf "%s: it reads the Secret %s, which is not mounted; add that name to `secrets`" $name (base .)) -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{- range $name, $tier := dict "ram" "CPU" "disk" "DISK" -}}
{{- if regexMatch `"salt":([^"]|"[^"])` (get $.Values $name | toRawJson | lower) -}}
{{- fail (printf "%s.quotas: a tenant's salt would be readable in the pod's config; put the quotas in a Secret, and give `env` KVRACK_TIERS_%s_QUOTAS from that" $name $tier) -}}
{{- end -}}
{{- end -}}

{{- $quotas := list "KVRACK_TIERS_CPU_QUOTAS" "KVRACK_TIERS_DISK_QUOTAS" -}}
{{- range .Values.env -}}
{{- if and (hasPrefix "KVRACK_" .name) (not (has .name $quotas)) -}}
{{- fail (printf "env: %s would override the config from which the chart makes the memory limit and the mounts; use the chart's values" .name) -}}
{{- end -}}
{{- end -}}
{{- range concat .Values.env .Values.vllm.env -}}
{{- if and .value (has .name (concat $quotas (list "AWS_SECRET_ACCESS_KEY" "AWS_SESSION_TOKEN" "HF_TOKEN"))) -}}
{{- fail (printf "env: %s would be readable in the pod; put it in a Secret, and give valueFrom.secretKeyRef" .name) -}}
{{- end -}}
{{- end -}}

{{- range keys .Values.podLabels -}}
{{- if or (hasKey (include "kvrack.labels" $ | fromYaml) .) (eq . "kvrack/fleet") -}}
{{- fail (printf "podLabels: the chart sets %s itself; remove it" .) -}}
{{- end -}}
{{- end -}}
