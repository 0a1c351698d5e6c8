{{- if .Values.networkPolicy.enabled }}
# Engines use the socket, and a node can always reach its own pods, so neither needs a rule.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "kvrack.name" . }}
  labels: {{- include "kvrack.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "kvrack.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- /* A rule with an empty `from` would admit everyone. */}}
    {{- with .Values.networkPolicy.httpFrom }}
    - ports: [{port: 9470}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- if .Values.peers.secretName }}
    - ports: [{port: 9471}]
      from:
        - podSelector:
            matchLabels: {{- include "kvrack.fleetSelector" . | nindent 14 }}
    {{- end }}
{{- end }}
