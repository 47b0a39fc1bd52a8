# A Hugging Face name, an s3:// or gs:// URL, or a path on a volume.
# Leave it empty to set settings.model_repository instead.
model: ""

# Any flag of `stoker serve`, as in its --config file. The chart sets the ports and the host.
settings:
  log_format: json

image:
  repository: stoker  # Build it from deploy/Dockerfile, and push it to your own registry.
  tag: ""  # The chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 1  # Without autoscaling.
grpc: false
drainSeconds: 60  # For open requests, when a pod is stopped.
startupSeconds: 1800  # For the download and the load.

# The pods that one model spans. settings.tp_size times settings.pp_size counts all their GPUs.
nodes: 1

# A router, of `replicas` pods, in front of a context pool and a generation pool. The image needs the
# `nixl` extra, and secrets.environment a STOKER_KV_TRANSFER_KEY.
disaggregated:
  enabled: false
  netDevices: all  # UCX_NET_DEVICES
  # `args` are more flags, such as --tp-size=2. Empty `resources` stand for those below.
  context: {replicas: 1, args: [], resources: {}}
  generation: {replicas: 1, args: [], resources: {}}
  router:
    args: []
    resources:
      requests: {cpu: "2", memory: 2Gi}

# The names of Secrets that you have made.
secrets:
  tenants: ""  # With tenants.yaml. Without it, whoever can reach the Service can use it.
  tls: ""  # With tls.crt and tls.key.
  mutualTls: false  # Clients must be signed by that Secret's ca.crt.
  environment: ""  # Its entries become variables, such as HF_TOKEN.

resources:
  limits:
    nvidia.com/gpu: 1
  requests:
    cpu: "8"
    memory: 32Gi
sharedMemory: 1Gi
cacheClaim: ""  # A PersistentVolumeClaim for models and kernels. Otherwise each pod downloads.
serviceAccountName: ""
nodeSelector: {}
tolerations: []

# Needs KEDA, and a Prometheus that scrapes the pods.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 8
  queuedPerReplica: 8
  # An empty queue alone would remove replicas that are busy.
  runningPerReplica: 128
  prometheusUrl: http://prometheus-operated.monitoring:9090

# Needs the Prometheus operator. It brings a PodMonitor and the alerts.
monitoring:
  enabled: false
  labels: {}

networkPolicy:
  enabled: true
  clients:
    - podSelector: {}  # Every pod of this namespace.
  scrapers:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
