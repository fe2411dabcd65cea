# Each gets a Deployment of vLLM pods and a headless Service, which the gateways watch.
# An entry can override any key of `engine`, and can also have:
#   source     the hub id or folder to load. Default: `name`
#   id         the model's part of its resources' names. Default: made from `name`
#   settings   more of the gateway's settings for it, such as `aliases` or `tokenizer`
#   prefill    a second Deployment, which computes long prompts, such as `{replicas: 1}`. It can
#              override any key of `engine`; its `args` follow the model's
models:
  - name: Qwen/Qwen3-0.6B

engine:
  image: vllm/vllm-openai:v0.36.0
  replicas: 2              # null leaves the number to an autoscaler of your own.
  # Follows the gauge prefixgate_replicas_wanted, in place of `replicas`. It needs `monitoring`.
  autoscaling:
    with: ""               # keda, or hpa if an adapter serves Prometheus' series as external metrics.
    min: 1
    max: 8
    prometheus: ""         # For KEDA: the address, such as http://prometheus-operated.monitoring:9090.
    shrinkSeconds: 600     # A pod is kept this long after the load last wanted it.
  gpus: 1                  # For each pod. Tensor parallel, over what `args` leave of them.
  gpuResource: nvidia.com/gpu
  args: []                 # A list of strings: quote numbers.
  env: {}
  resources: {}
  startSeconds: 1800       # To download and load the model.
  drainSeconds: 120        # For running requests, when a pod is deleted.
  promptTokenIds: true     # Lets sampled chats resume. Set it to false for an image before vLLM 0.36.
  # By default it is /health_generate, which notices a hung engine. That also fails while an engine is
  # paused or asleep, so a model that can be gets /health. vLLM 0.32 has only /health.
  livenessPath: ""
  # A surge would need spare GPUs.
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  maxUnavailable: 1        # In a voluntary disruption, such as a node's drain.
  # A cache tier in each pod's host memory; 0 is none. It is added to `sharedMemory` and to the
  # pod's memory. If `args` set up tiers themselves, give their size in host memory here.
  hostCacheGiB: 0
  memoryGiB: 16            # Asked for beside that tier, unless `resources` name the memory.
  sharedMemory: 8Gi
  cacheClaim: ""           # A PersistentVolumeClaim for weights. Without one, each pod downloads.
  volumes: []
  volumeMounts: []
  # The `vllm` user of vLLM's image.
  podSecurityContext: {runAsNonRoot: true, runAsUser: 2000, runAsGroup: 0, fsGroup: 0}
  runtimeClassName: ""
  nodeSelector: {}
  affinity: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

gateway:
  image: prefixgate:0.2.0  # Build it from deploy/Dockerfile, and push it to your registry.
  replicas: 2
  cluster: true            # One scheduler, and one set of limits, for all the gateways.
  # The settings file. The chart adds `models` and `server.api_keys`. It fixes `server.host` and
  # `server.port`, on which the Service and the probes rely, whatever is given here.
  settings:
    routing:
      hashing: token       # A new core can then rebuild all of its index from KV events.
    health:
      drain_timeout_s: 120 # A number, since the pods' grace period is worked out from it.
    token_log:
      max_total_mb: 2048
  # Each gateway has a volume for its usage, its responses' owners, its state and its token log.
  # Without one, the gateways are a Deployment, and all of that goes with each pod.
  persistence: {enabled: true, size: 5Gi, storageClass: ""}
  # Default: /ready with one model. With several, /health: /ready fails if any one is down.
  readinessPath: ""
  env: {}
  resources:
    requests: {cpu: "1", memory: 1Gi}
  service: {type: ClusterIP, port: 8000, annotations: {}}
  volumes: []
  volumeMounts: []
  podSecurityContext: {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 0, fsGroup: 0}
  nodeSelector: {}
  tolerations: []

# A Secret with `api-key`, for clients, `engine-key` and, for `monitoring`, `admin-key`. Without one, the
# chart makes them at random and keeps them across upgrades. Tools that only render the chart cannot
# keep them, so give those a Secret.
existingSecret: ""
hubTokenSecret: ""         # A Secret with `token`, for gated models.
imagePullSecrets: []

networkPolicy:
  enabled: true
  clients: []              # Peers that may reach the gateways, Prometheus too. Empty: anyone.

monitoring:
  enabled: false           # A ServiceMonitor and alert rules. Needs the Prometheus Operator.
  labels: {}               # Those by which your Prometheus selects them.
  dashboard: false         # A ConfigMap for Grafana's sidecar.
