{{/* Short enough for the longest suffix to fit in a Service's 63 characters. */}}
{{- define "weir.name" -}}
{{- $name := ternary .Release.Name (printf "%s-weir" .Release.Name) (contains "weir" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 57 | trimSuffix "-" -}}
{{- end -}}

{{- define "weir.selector" -}}
app.kubernetes.io/name: weir
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "weir.labels" -}}
{{ include "weir.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end -}}

{{/* It ends with the labels, so that a caller can add its own. */}}
{{- define "weir.metadata" -}}
name: {{ include "weir.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "weir.labels" . | nindent 2 }}
{{- end -}}

{{- define "weir.secretName" -}}
{{- if and .Values.secret.existingName .Values.secret.values -}}
{{- fail "Set secret.existingName or secret.values, not both." -}}
{{- else if .Values.secret.values -}}
{{- include "weir.name" . -}}
{{- else -}}
{{- .Values.secret.existingName -}}
{{- end -}}
{{- end -}}

{{/* PromQL matchers for this release alone, so that two releases neither mix nor alert twice. */}}
{{- define "weir.series" -}}
namespace={{ quote .Release.Namespace }}, job={{ include "weir.name" . | quote }}
{{- end -}}
