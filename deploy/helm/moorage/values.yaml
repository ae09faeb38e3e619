# Values that YuniKorn's chart also has keep their names. docs/kubernetes.md lists those that are ignored.

image:
  # Build it from the Dockerfile, and push it where the cluster can pull it.
  repository: moorage
  # Empty is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Becomes the ConfigMap yunikorn-defaults: queues.yaml, and settings such as log.level.
yunikornDefaults: {}
# The default image and shared volumes of `moorage run --context`, as a pod template. See docs/cluster.md.
podTemplate: {}
# The name of the Secret that holds the settings of the `ldap` group resolver.
ldapSecret: ""

history:
  # The name of a Secret whose key `url` holds postgresql://USER:PASSWORD@HOST/DATABASE. Without it, each replica keeps
  # its own history, which ends with its pod.
  secret: ""
  key: url
  # How long ended jobs are kept. Usage by user and queue is kept for ever.
  days: 400

# One replica schedules, the others stand by, and all answer HTTP. The webhook has as many replicas.
replicaCount: 2
serviceAccount: moorage
hostNetwork: false
# "[::]" in a cluster whose pods have IPv6 addresses.
listenAddress: 0.0.0.0
priorityClassName: system-cluster-critical
resources:
  requests:
    cpu: 200m
    memory: 1Gi
  limits:
    memory: 2Gi
affinity: {}
nodeSelector: {}
tolerations: []
podLabels: {}
podAnnotations: {}

service:
  type: ClusterIP
  port: 9080
  portWeb: 9889
# Whether the Service also has portWeb. Both ports serve the pages and the API.
enableWebService: true

# Who may read the pages, the API and the metrics through the Service, as the subjects of a ClusterRoleBinding.
readers: []
# Serve them to anyone who can reach a pod, as YuniKorn does.
insecureNoAuth: false
serviceMonitor:
  # Has effect only where the Prometheus operator is installed.
  enabled: true
  labels: {}

embedAdmissionController: true
admissionController:
  # The API server calls both the webhook and the scheduler, so this too puts all pods on the host's network.
  hostNetwork: false
  service:
    type: ClusterIP
  resources:
    requests:
      cpu: 100m
      memory: 160Mi
    limits:
      memory: 500Mi
  # While no replica answers, Ignore admits pods unchanged and Fail refuses them. Identities are guarded either way.
  failurePolicy: Ignore
  # Pods and workloads here are never sent for changes, whatever the settings say.
  exemptNamespaces: [kube-system]
  # Believe the user.info of pods that are older than this install. Unset means yes if YuniKorn's webhook is found.
  trustOlderPods: null
