{{- if .Values.ingress.enabled }}
{{- $host := required "ingress.enabled needs ingress.host." .Values.ingress.host }}
{{- $protocol := dict "nginx.ingress.kubernetes.io/backend-protocol" (include "weir.scheme" .) }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "weir.metadata" . | nindent 2 }}
  annotations:
    {{- merge dict .Values.ingress.annotations $protocol | toYaml | nindent 4 }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecretName }}
  tls:
    - hosts: [{{ quote $host }}]
      secretName: {{ quote . }}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "weir.name" . }}
                port: {name: http}
{{- end }}
