{{- if and .Values.peers.secretName (not (.Values.peers.options).directory) }}
# Its name stands for the addresses of all servers, and each resolves it every 5 seconds.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kvrack.name" . }}-peers
  labels: {{- include "kvrack.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # A server that is still scanning its disk has to be a member, or a clear would pass it over.
  publishNotReadyAddresses: true
  selector: {{- include "kvrack.fleetSelector" . | nindent 4 }}
  ports:
    - {name: peers, port: 9471}
{{- end }}
