apiVersion: v1
kind: Service
metadata:
  {{- include "weir.metadata" . | nindent 2 }}
spec:
  {{- if .Values.service.headless }}
  clusterIP: None
  {{- end }}
  selector:
    {{- include "weir.selector" . | nindent 4 }}
  ports:
    - { name: grpc, port: 8081, targetPort: grpc, appProtocol: grpc }
    - { name: http, port: 8080, targetPort: http, appProtocol: http }
    - { name: metrics, port: 9090, targetPort: metrics, appProtocol: http }
