apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name | quote }}
spec:
  type: {{ .Values.serviceType }}
  selector: {{ include "mstar.labels" (list . (eq .Values.frontend "dynamo" | ternary "frontend" "engine")) }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    {{- if eq .Values.frontend "triton" }}
    - {name: grpc, port: 8001, targetPort: grpc}
    {{- end }}
