{{- if not .Values.rulesConfigMap }}
{{- if not (kindIs "string" .Values.rules) }}
{{- fail "rules must be text, because Helm would rewrite its numbers: write `rules: |`, or use --set-file" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "weir.metadata" . | nindent 2 }}
data:
  rules.yaml: {{ required "set rules or rulesConfigMap" .Values.rules | quote }}
{{- end }}
