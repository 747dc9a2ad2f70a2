# Prompts and replies have workers of their own. Mooncake checks no one, so keep other pods away
# from the workers with a NetworkPolicy.
# Apply ../cache.yaml first, and set `image` to where you pushed ../Dockerfile's.
apiVersion: nvidia.com/v1beta1
kind: DynamoGraphDeployment
metadata:
  name: mstar-disaggregated
spec:
  components:
    - name: Frontend
      type: frontend
      replicas: 1
      runtimeVersionOverride: "1.6.1"
      podTemplate:
        spec:
          containers:
            - name: main
              image: mstar:0.1.0
              command: [python3, -m, dynamo.frontend]
              args: [--router-mode, kv, --migration-limit, "2"]
              env:
                - {name: DYN_HTTP_PRE_COMMIT_ERROR_PEEK_MS, value: "200"}
    - name: prefill
      type: prefill
      replicas: 1
      runtimeVersionOverride: "1.6.1"
      podTemplate:
        spec:
          terminationGracePeriodSeconds: 45
          containers:
            - name: main
              image: mstar:0.1.0
              command: [python3, -m, mstar.integrations.dynamo]
              args: [smolvlm, --enable-metrics, --role, prefill, --publish-events]
              resources:
                limits: {nvidia.com/gpu: "1"}
              env:
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: hf-token-secret, key: HF_TOKEN, optional: true}
              volumeMounts:
                - {name: cache, mountPath: /home/ubuntu/.cache}
          securityContext: {fsGroup: 1000}
          volumes:
            - name: cache
              persistentVolumeClaim: {claimName: mstar-cache}
    - name: decode
      type: decode
      replicas: 1
      runtimeVersionOverride: "1.6.1"
      podTemplate:
        spec:
          terminationGracePeriodSeconds: 45
          containers:
            - name: main
              image: mstar:0.1.0
              command: [python3, -m, mstar.integrations.dynamo]
              args: [smolvlm, --enable-metrics, --role, decode, --publish-events]
              resources:
                limits: {nvidia.com/gpu: "1"}
              env:
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: hf-token-secret, key: HF_TOKEN, optional: true}
              volumeMounts:
                - {name: cache, mountPath: /home/ubuntu/.cache}
          securityContext: {fsGroup: 1000}
          volumes:
            - name: cache
              persistentVolumeClaim: {claimName: mstar-cache}
