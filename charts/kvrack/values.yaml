# docs/kubernetes.md is the guide to these values.

image:
  # Required: where you have pushed the image of examples/deploy/Dockerfile.
  repository: ""
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
# For both images, as in [{name: registry-login}].
imagePullSecrets: []

# The nodes that get a server. An engine can run only on those.
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
affinity: {}
# A class above the engines' keeps the server's room on a full node while its pod is replaced.
priorityClassName: ""

# The `cpu` tier of each node. It also takes a tier's eviction, quotas, pin_limit and ttl.
ram:
  capacity: 4GiB

# The `disk` tier of each node. It also takes a tier's eviction, quotas, pin_limit, ttl, write, write_budget,
# timeout and compression, and the options direct and io.
disk:
  enabled: true
  capacity: 32GiB
  # Folders of the node that share the capacity. Each must be new, empty, or kvrack's already.
  hostPaths: [/var/cache/kvrack]

# The config's `pool`. It also takes preallocate, hugepages and numa.
pool:
  staging: 256MiB

# The memory that the container gets beyond its pool and its index.
memoryOverhead: 1GiB
# The CPU that it requests. It has no limit, since engines would wait while it is throttled.
cpuRequest: "1"

# Lets each server load from the RAM and the disks of the others. It also takes a tier's timeout
# and lookup_timeout, and the options tls, connections, threads and directory.
peers:
  # A Secret with the key `secret`. Naming one turns peers on.
  secretName: ""

# Tiers of type fs, s3 or valkey, written as in a config. They come after the peers.
sharedTiers: []

encryption:
  # A Secret with the keys. Naming one turns encryption on.
  secretName: ""
  # Entries of that Secret. The first seals, and any opens.
  keys: [key]
  # What to do before each start with chunks on disk that are plain or under another key:
  # none, convert (`kvrack migrate`) or erase (`kvrack migrate --clear`).
  migrate: none

# More Secrets for the tiers. Each entry of one is the file /run/secrets/SECRET/ENTRY.
secrets: []

# The node's folders for the socket, and for the record of clears.
socketHostPath: /run/kvrack
stateHostPath: /var/lib/kvrack

# Set it if the primary address of a pod is IPv6.
ipv6: false

networkPolicy:
  enabled: true
  # Who may read the metrics and the status, which names models. Empty means no pod.
  httpFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

monitoring:
  # Makes a PodMonitor and a PrometheusRule, in place of the pods' prometheus.io annotations.
  prometheusOperator: false
  # For those two, if your Prometheus selects them by label.
  labels: {}
  # Makes a ConfigMap with the dashboard, for Grafana's sidecar.
  dashboard: false

# How many servers an upgrade restarts at a time: a number or a percentage.
maxUnavailable: 1
# The longest that a server takes to flush when it stops.
flushTimeoutSeconds: 25
logLevel: info

# RuntimeDefault refuses io_uring on recent runtimes, and the disk tier then uses threads.
seccompProfile:
  type: RuntimeDefault
serviceAccountAnnotations: {}
podAnnotations: {}
podLabels: {}
# Added to the server's container and pod, in the forms of Kubernetes.
env: []
volumes: []
volumeMounts: []

# An example Deployment of vLLM, whose engines use the server of their node.
vllm:
  enabled: false
  # Required: where you have pushed the image of examples/deploy/vllm.Dockerfile, with its tag.
  image: ""
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  replicas: 1
  # More arguments of `vllm serve`.
  args: []
  env: []
  resources:
    limits: {nvidia.com/gpu: 1}
