"""Where gpufab keeps things on a node."""

CONFIG = "/etc/gpufab"
STATE = "/var/lib/gpufab"
CACHE = "/var/cache/gpufab"
RUNTIME = "/run/gpufab"
LOG = "/var/log/gpufab.log"
UPGRADE_LOG = "/var/log/gpufab-upgrade.log"
DOCKER_SETTINGS = "/etc/docker/daemon.json"

REMOVED_RECORD = f"{CONFIG}/removed.json"
ROOT_AUTHORIZED_KEYS = "/root/.ssh/authorized_keys"
CLUSTER_RECORD = f"{CONFIG}/cluster.json"
POLICY_RECORD = f"{CONFIG}/policy.json"
POLICY_STAMP = f"{CONFIG}/node.json"  # who this node is, and which policy it has
SOURCES_RECORD = f"{CONFIG}/sources.json"  # the proxy's and pip's variables, for the agent and jobs
SOURCES_ENV = f"{CONFIG}/sources.env"  # the same, for Docker and the workspace
DOCKER_LOGIN = f"{CONFIG}/docker"  # a `docker --config` directory that holds the registry's credential
PUBLISHED_IMAGES = f"{STATE}/published"  # on the registry's node: what the registry holds
NODE_IMAGES = f"{STATE}/images"  # on every node: what it has pulled
MAINTENANCE_RECORD = f"{STATE}/maintenance.json"  # while an upgrade or a reboot is unfinished
JOBS = f"{STATE}/jobs"
RUNNING_JOBS = f"{RUNTIME}/jobs"  # a tmpfs: claims, keys and secrets, gone when the job ends
COORDINATED_JOBS = f"{RUNTIME}/coordinators"
TRAIN_USERS = f"{CONFIG}/train_users"  # one name a line
JOB_GATE = f"{CONFIG}/job-gate"  # the one command that sudo lets them run
NOTIFY_SETTINGS = f"{CONFIG}/notify.json"  # notify_command, for root only
NOTIFY_STATE = f"{STATE}/notifications"
NOTIFY_RUNNING = f"{NOTIFY_STATE}/running"  # an orderly shutdown removes it
NOTIFY_RUNTIME = "/run/gpufab-notify"

MONITORING = f"{CONFIG}/monitoring"
MONITORING_RECORD = f"{MONITORING}/node.json"  # this node has the role, and which node has the server
ALERT_FORWARDING = f"{MONITORING}/forwarding.json"  # on the server's node, if Alertmanager has no receiver
METRICS = "/run/gpufab-health/gpufab.prom"  # for node_exporter's textfile collector

KUBERNETES_RECORD = f"{CONFIG}/kubernetes.json"  # gpufab has made the node a member, of this cluster
KUBERNETES_GPUS = f"{CONFIG}/kubernetes-gpus.json"
KUBERNETES_NODES = f"{STATE}/kubernetes-nodes.json"  # on the control node: each member's address and subnet
KUBERNETES_TICKET = f"{RUNTIME}/kubernetes-ticket.json"
KUBERNETES_ADMIN = "/etc/kubernetes/admin.conf"
KUBERNETES_CA = "/etc/kubernetes/pki/ca.crt"
KUBELET_LOGIN = "/etc/kubernetes/kubelet.conf"
POD_IMAGES = "/var/lib/containerd/gpufab-kubernetes"  # so that a disk that was mounted for images serves both
POD_RUNTIME = "/run/gpufab-containerd"
POD_SOCKET = f"{POD_RUNTIME}/containerd.sock"
POD_NETWORK = "/etc/cni/net.d/05-gpufab.conflist"

SLURM_RECORD = f"{CONFIG}/slurm.json"  # gpufab has made the node a member; what users' jobs need to know
SLURM_GPUS = f"{CONFIG}/slurm-gpus.json"
SLURMD_ENVIRONMENT = f"{CONFIG}/slurmd.env"  # only on a node that takes Slurm's jobs
SLURM_CONF = "/etc/slurm/slurm.conf"
SLURM_DATA = "/var/lib/gpufab-slurm"
SLURM_SPOOL = f"{SLURM_DATA}/spool"
SLURM_DEVICES = "/run/gpufab-slurm"  # a link to the device file of each of Slurm's GPUs


def job(name: str) -> str:
    return f"{JOBS}/{name}"


def running_job(name: str) -> str:
    return f"{RUNNING_JOBS}/{name}"


def registry_ca(registry: str) -> str:
    return f"/etc/docker/certs.d/{registry}/ca.crt"
