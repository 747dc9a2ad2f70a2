{{- if eq .Values.frontend "dynamo" }}
{{- $labels := include "mstar.labels" (list . "frontend") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-frontend
  labels: {{ $labels }}
spec:
  replicas: {{ .Values.dynamo.frontendReplicas }}
  {{- include "mstar.rollout" . | nindent 2 }}
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      {{- include "mstar.pod" . | nindent 6 }}
      containers:
        - name: frontend
          image: {{ .Values.image | quote }}
          command: [python3, -m, dynamo.frontend]
          args: [{{ if .Values.dynamo.kvRouting }}--router-mode, kv, {{ end }}--migration-limit, "2"]
          env:
            {{- include "mstar.dynamoEnv" . | nindent 12 }}
            - {name: DYN_NAMESPACE_PREFIX, value: {{ include "mstar.dynamoNamespace" . }}}
            - {name: DYN_HTTP_PRE_COMMIT_ERROR_PEEK_MS, value: "200"}
            - {name: DYN_TCP_REQUEST_TIMEOUT, value: "60"}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            # It answers before it has fetched the workers' tokenizer.
            initialDelaySeconds: 15
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /live, port: http}
            initialDelaySeconds: 60
            timeoutSeconds: 5
          {{- include "mstar.drain" . | nindent 10 }}
{{- end }}
