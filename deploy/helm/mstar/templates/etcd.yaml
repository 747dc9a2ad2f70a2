{{- if and (eq .Values.frontend "dynamo") (not .Values.dynamo.etcdEndpoints) }}
{{- $labels := include "mstar.labels" (list . "etcd") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-etcd
  labels: {{ $labels }}
spec:
  replicas: 1
  # Two at once would be two separate stores.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
    spec:
      {{- include "mstar.pod" . | nindent 6 }}
      containers:
        - name: etcd
          image: {{ .Values.dynamo.etcdImage | quote }}
          command: [etcd]
          args:
            - --data-dir=/data/etcd
            - --listen-client-urls=http://0.0.0.0:2379
            - --advertise-client-urls=http://{{ .Release.Name }}-etcd:2379
          ports:
            - {name: client, containerPort: 2379}
          readinessProbe:
            httpGet: {path: /health, port: client}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - {name: data, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-etcd
spec:
  selector: {{ $labels }}
  ports:
    - {name: client, port: 2379, targetPort: client}
{{- end }}
