# It has no rights in the cluster. A cloud's annotations can give it a role for an s3 tier.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "kvrack.name" . }}
  labels: {{- include "kvrack.labels" . | nindent 4 }}
  {{- with .Values.serviceAccountAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: false
