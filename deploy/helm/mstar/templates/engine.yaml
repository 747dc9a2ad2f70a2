{{- $dynamo := eq .Values.frontend "dynamo" }}
{{- $triton := eq .Values.frontend "triton" }}
{{- $labels := include "mstar.labels" (list . "engine") }}
{{- $health := ternary "/v2/health/ready" "/health" $triton }}
{{- if and .Values.apiKeySecret (or $dynamo $triton) }}
{{- fail "only the standalone frontend checks an API key; remove apiKeySecret, and check keys at a gateway" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{ $labels }}
spec:
  replicas: {{ .Values.replicas }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  {{- include "mstar.rollout" . | nindent 2 }}
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
      annotations:
        checksum/config: {{ include "mstar.revision" . | quote }}
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ get (dict "standalone" 8000 "dynamo" 9090 "triton" 8002) .Values.frontend | quote }}
    spec:
      {{- include "mstar.pod" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- if and .Values.cache.persistent (eq .Values.cache.accessMode "ReadWriteOnce") }}
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{ $labels }}
      {{- end }}
      containers:
        - name: mstar
          image: {{ .Values.image | quote }}
          command: {{ ternary "[python3, -m, mstar.integrations.dynamo]" "[mstar, serve]" $dynamo }}
          args:
            - {{ .Values.model | quote }}
            {{- if not $dynamo }}
            - --frontend
            - {{ .Values.frontend }}
            {{- end }}
            - --enable-metrics
            {{- if and $dynamo .Values.dynamo.kvRouting }}
            - --publish-events
            {{- end }}
            {{- if .Values.config }}
            - --config
            - /etc/mstar/config.yaml
            {{- end }}
            {{- range .Values.args }}
            - {{ kindIs "string" . | ternary . (toJson .) | quote }}
            {{- end }}
          env:
            {{- with .Values.hubTokenSecret }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: HF_TOKEN, optional: true}
            {{- end }}
            {{- with .Values.apiKeySecret }}
            - name: MSTAR_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: MSTAR_API_KEY}
            {{- end }}
            {{- if $dynamo }}
            {{- include "mstar.dynamoEnv" . | nindent 12 }}
            - {name: DYN_SYSTEM_PORT, value: "9090"}
            - {name: DYN_NAMESPACE, value: {{ include "mstar.dynamoNamespace" . }}}
            # Dynamo takes only one model card per namespace, so each revision has its own.
            - {name: DYN_NAMESPACE_WORKER_SUFFIX, value: {{ include "mstar.revision" . | quote }}}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ ternary 9090 8000 $dynamo }}}
            {{- if $triton }}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
            {{- end }}
          resources: {{ merge (deepCopy .Values.resources) (dict "limits" (dict "nvidia.com/gpu" .Values.gpus)) | toJson }}
          startupProbe:
            httpGet: {path: {{ $health }}, port: http}
            periodSeconds: 5
            failureThreshold: {{ div .Values.startupSeconds 5 }}
          readinessProbe:
            httpGet: {path: {{ $health }}, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: {{ $health }}, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          {{- include "mstar.drain" . | nindent 10 }}
          volumeMounts:
            - {name: cache, mountPath: /home/ubuntu/.cache}
            - {name: shm, mountPath: /dev/shm}
            {{- if .Values.config }}
            - {name: config, mountPath: /etc/mstar}
            {{- end }}
      volumes:
        - name: cache
          {{- if .Values.cache.persistent }}
          persistentVolumeClaim: {claimName: {{ .Values.cache.existingClaim | default (printf "%s-cache" .Release.Name) | quote }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ .Values.shmSize | quote }}}
        {{- if .Values.config }}
        - name: config
          configMap: {name: {{ .Release.Name | quote }}}
        {{- end }}
