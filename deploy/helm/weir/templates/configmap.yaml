{{- include "weir.checkConfig" . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "weir.metadata" . | nindent 2 }}
data:
  weir.yaml: |
    {{- include "weir.config" . | nindent 4 }}
