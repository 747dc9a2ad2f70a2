# Each worker serves whole requests.
# Set `image` to where you pushed the image of the Dockerfile beside this file.
apiVersion: nvidia.com/v1beta1
kind: DynamoGraphDeployment
metadata:
  name: mstar-aggregated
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
              image: mstar-dynamo
              command: [python3, -m, dynamo.frontend]
              args: [--migration-limit, "2"]
              env:
                - {name: DYN_HTTP_PRE_COMMIT_ERROR_PEEK_MS, value: "200"}
    - name: worker
      type: worker
      replicas: 1
      runtimeVersionOverride: "1.6.1"
      podTemplate:
        spec:
          terminationGracePeriodSeconds: 45
          containers:
            - name: main
              image: mstar-dynamo
              command: [python3, -m, mstar.integrations.dynamo]
              args: [smolvlm, --enable-metrics]
              resources:
                limits: {nvidia.com/gpu: "1"}
