# standalone, dynamo or triton.
frontend: standalone
# A family, a shipped config, a Hugging Face id or a folder.
model: smolvlm
# Further engine flags, as in [--served-model-name, chat, --revision, v2].
args: []
# The content of a config file, as in {model: smolvlm, max_concurrent_requests: 64}.
config: {}
# Further variables for mstar and Dynamo's frontend, in Kubernetes's form.
env: []

# Where you pushed the image of deploy/Dockerfile.
image: mstar:0.1.0
imagePullSecrets: []
replicas: 1
# Per pod.
gpus: 1
# Requests and limits besides the GPUs.
resources: {}
nodeSelector: {}
tolerations: []
# For Triton's tensors and for NCCL.
shmSize: 2Gi
# For downloading weights and compiling kernels.
startupSeconds: 1800
serviceType: ClusterIP

# A Secret with the key HF_TOKEN, for gated and private models. It need not exist.
hubTokenSecret: hf-token-secret
# A Secret with the key MSTAR_API_KEY. Only the standalone frontend checks keys.
apiKeySecret: ""

# Weights and compiled kernels.
cache:
  # False gives each pod an empty folder.
  persistent: true
  # Without one, the chart makes a claim.
  existingClaim: ""
  # ReadWriteOnce keeps all pods on one node, and ReadWriteMany lets them spread.
  accessMode: ReadWriteOnce
  storageClass: ""
  size: 100Gi

dynamo:
  frontendReplicas: 1
  # Routes each prompt to the worker that has its beginning cached. Not for --dynamo-mode text.
  kvRouting: true
  # Without these, the chart runs an etcd of one pod.
  etcdEndpoints: ""
  etcdImage: quay.io/coreos/etcd:v3.4.23
