{{- if .Values.prometheusRule.enabled }}
{{- $rules := .Files.Get "files/rules.yaml" | replace "job=\"weir\"" (include "weir.series" .) }}
{{- $groups := ($rules | replace "docs/runbook.md" .Values.prometheusRule.runbookUrl | fromYaml).groups }}
{{- $disabled := .Values.prometheusRule.disabledAlerts }}
{{- $unknown := $disabled }}
{{- range $group := $groups }}
  {{- $kept := list }}
  {{- range $group.rules }}
    {{- $unknown = without $unknown .alert }}
    {{- if not (has .alert $disabled) }}
      {{- $kept = append $kept . }}
    {{- end }}
  {{- end }}
  {{- $_ := set $group "rules" $kept }}
{{- end }}
{{- if $unknown }}
  {{- fail (printf "prometheusRule.disabledAlerts names no such alert: %s" (join ", " $unknown)) }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "weir.metadata" . | nindent 2 }}
    {{- with .Values.prometheusRule.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
