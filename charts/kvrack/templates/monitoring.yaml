{{- $labels := include "kvrack.labels" . | fromYaml }}
{{- if .Values.monitoring.prometheusOperator }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "kvrack.name" . }}
  labels: {{- merge dict $labels .Values.monitoring.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "kvrack.selector" . | nindent 6 }}
  # The alerts expect the job to be named kvrack.
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: http
      relabelings:
        # A node keeps its name on the dashboard when its pod is replaced.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "kvrack.name" . }}
  labels: {{- merge dict $labels .Values.monitoring.labels | toYaml | nindent 4 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kvrack.name" . }}-dashboard
  labels:
    {{- toYaml $labels | nindent 4 }}
    grafana_dashboard: "1"
data:
  kvrack.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
