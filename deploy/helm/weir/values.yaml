# Gateways. More than one needs `redis` in the configuration.
replicaCount: 1

# Build it from deploy/Dockerfile, and push it to your own registry.
image:
  repository: weir
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Weir's configuration file, as text: --set-file config=weir.yaml. A change is reloaded with no
# restart. The chart sets the listen addresses, `shutdown` and `admin_token`.
config: |
  pools:
    default:
      backends: [k8s+http://vllm:8000] # the Service vllm, and its pods' port

# A Secret whose keys appear as files beside the configuration, which names them as {file: KEY}.
secret:
  existingName: ""
  values: {} # or have the chart make the Secret from these
  adminTokenKey: admin-token # "" for no token; the admin port then serves only /metrics

# The pod's termination grace period is worked out from these.
shutdown:
  delaySeconds: 10 # still accepting, while Services and ingresses drop the pod
  graceSeconds: 600 # then for running answers: 15,000 tokens at 40 ms each

listenHost: 0.0.0.0 # "[::]" in an IPv6 cluster

service:
  type: ClusterIP
  port: 8080
  annotations: {}

# For the client port only.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecretName: ""
  # For ingress-nginx. docs/deploy.md says what any other proxy needs.
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    # No limit here: Weir has one, and its 413 is in the API's own format.
    nginx.ingress.kubernetes.io/proxy-body-size: "0"
    # An answer that does not stream is silent for its queue_timeout plus timeouts.response:
    # by default, up to seven hours on a background route.
    nginx.ingress.kubernetes.io/proxy-read-timeout: "25300"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "120"

# The same through the Gateway API.
httpRoute:
  enabled: false
  parentRefs: [] # such as [{name: public, namespace: gateways}]
  hostnames: []
  annotations: {}
  # It would cover the whole of a stream. 0s is none, which leaves it to Weir's own timeouts.
  timeout: 0s

# For k8s+ backends: a Role to list and watch EndpointSlices, in each namespace that config names.
# With no such backend, the pod gets no token.
rbac:
  create: true
  namespaces: [] # more of them, for backends that come from a ${VARIABLE}
serviceAccountName: "" # an account of your own, in place of the chart's

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# Lists of NetworkPolicy peers.
networkPolicy:
  enabled: false
  clientsFrom: [] # empty lets anyone in
  adminFrom: [] # empty lets nobody in, so name Prometheus

# These two need the Prometheus Operator. Its selectors may ask for labels.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s
prometheusRule:
  enabled: false
  labels: {}
  runbookUrl: docs/runbook.md # where your on-call engineers can open that page
  disabledAlerts: []

# A ConfigMap for Grafana's dashboard sidecar.
grafanaDashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# Scales vLLM, not the gateways. Needs KEDA, and a Prometheus that scrapes this release.
keda:
  prometheusUrl: ""
  authenticationRef: {}
  scaleDownWindowSeconds: 900 # a replica takes minutes to come back
  # By pool: {scaleTargetRef: {name: vllm-chat}, minReplicas: 2, maxReplicas: 8}, and a
  # namespace if it is not the release's. minReplicas: 0 needs the pool's scale_to_zero.
  pools: {}

# A gateway is one event loop. It has no CPU limit, because throttling would stall every stream.
# The memory limit covers Weir's default 512 MiB each for uploads, queued bodies and resuming.
resources:
  requests: {cpu: "1", memory: 1Gi}
  limits: {memory: 2Gi}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

env: []
envFrom: []
extraVolumes: []
extraVolumeMounts: []
podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: [] # empty spreads over nodes and zones, where that is possible
fullnameOverride: ""
