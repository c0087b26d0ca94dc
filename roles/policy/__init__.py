"""The cluster's policy, which every job obeys whatever its user's inventory says. A cluster without jobs has none."""

from provision.role import Cluster, JoinedFile, Node, Resources, paths

FILES = (paths.POLICY_STAMP, "/etc/ssh/ssh_host_*_key.pub")
ON_EVERY_NODE = True
JOB_ROLES = {"image", "workspace", "kubernetes", "slurm"}


def identity(cluster: Cluster, node: Node) -> Resources:
    if paths.POLICY_STAMP not in node.files and not cluster.once(_runs_jobs):
        return
    for path, (own_text, common_text) in cluster.policy_files(node.name).items():
        yield JoinedFile(path, own_text, common_text, 0o644)


def _runs_jobs(cluster: Cluster) -> bool:
    return any(JOB_ROLES.intersection(node.roles) for node in cluster.nodes)
