{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "weir.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "weir.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  {{- /* An empty `from` would admit everyone, so an empty list gets no rule. */}}
  ingress:
    {{- with .Values.networkPolicy.clients }}
    - from: {{ toJson . }}
      ports: [{ port: 8081 }, { port: 8080 }, { port: 9090 }]
    {{- end }}
    {{- with .Values.networkPolicy.namespaces }}
    - from:
        - namespaceSelector:
            matchExpressions:
              - { key: kubernetes.io/metadata.name, operator: In, values: {{ toStrings . | toJson }} }
      ports: [{ port: 8081 }, { port: 8080 }, { port: 9090 }]
    {{- end }}
    {{- with .Values.networkPolicy.scrapers }}
    - from: {{ toJson . }}
      ports: [{ port: 9090 }]
    {{- end }}
{{- end }}
