apiVersion: v1
kind: Service
metadata:
  {{- include "weir.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "weir.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
---
# Apart from the clients' Service, so that a load balancer never exposes the admin port.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "weir.name" . }}-admin
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "weir.labels" . | nindent 4 }}
    app.kubernetes.io/component: admin
spec:
  clusterIP: None
  # A gateway that is finishing its streams is still scraped.
  publishNotReadyAddresses: true
  selector:
    {{- include "weir.selector" . | nindent 4 }}
  ports:
    - {name: admin, port: 8081, targetPort: admin}
