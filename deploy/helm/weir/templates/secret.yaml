{{- if .Values.secret.values }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "weir.metadata" . | nindent 2 }}
data:
  {{- range $key, $value := .Values.secret.values }}
  {{ quote $key }}: {{ b64enc $value | quote }}
  {{- end }}
{{- end }}
