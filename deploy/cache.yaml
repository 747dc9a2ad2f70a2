# Weights and compiled kernels, for the manifests in dynamo/ and triton/.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mstar-cache
spec:
  # ReadWriteOnce will do if all workers run on one node.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
