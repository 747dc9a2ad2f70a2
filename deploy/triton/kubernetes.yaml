# One model per pod. Apply ../cache.yaml first, and set `image` to where you pushed ../Dockerfile's.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mstar-triton
spec:
  replicas: 1
  selector:
    matchLabels: {app: mstar-triton}
  template:
    metadata:
      labels: {app: mstar-triton}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      # The pause before SIGTERM, Triton's exit timeout, and time to unload.
      terminationGracePeriodSeconds: 50
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: triton
          image: mstar:0.1.0
          # It exits if the engine fails, which Triton alone would not notice.
          command: [mstar, serve]
          args: [smolvlm, --frontend, triton, --enable-metrics]
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hf-token-secret, key: HF_TOKEN, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          resources:
            limits: {nvidia.com/gpu: 1}
          # Downloading weights and compiling kernels can take minutes.
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            # Lets the Service stop sending requests first.
            preStop:
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: cache, mountPath: /home/ubuntu/.cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: mstar-cache}
        # Triton passes every tensor to its stubs through here, and the default is 64 MB.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: mstar-triton
spec:
  selector: {app: mstar-triton}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc}
    - {name: metrics, port: 8002, targetPort: metrics}
