"""The Kubernetes objects for a server whose ranks span several pods."""

import copy
from collections.abc import Mapping
from typing import Any

_Yaml = dict[str, Any]

LEADER_LABELS = {"leaderworkerset.sigs.k8s.io/worker-index": "0"}
_LEADER_ONLY_FIELDS = ("ports", "startupProbe", "readinessProbe", "livenessProbe")


def leader_worker_set(metadata: _Yaml, leader: _Yaml, num_nodes: int) -> _Yaml:
    """Returns a LeaderWorkerSet of one group. `leader` is the template of the pod that clients connect to."""
    worker = copy.deepcopy(leader)
    for field in _LEADER_ONLY_FIELDS:  # a worker has no HTTP server
        del worker["spec"]["containers"][0][field]
    group = {
        "size": num_nodes,
        "restartPolicy": "RecreateGroupOnPodRestart",  # ranks cannot rejoin a process group
        "leaderTemplate": leader,
        "workerTemplate": worker,
    }
    spec = {"replicas": 1, "startupPolicy": "LeaderCreated", "leaderWorkerTemplate": group}
    return {"apiVersion": "leaderworkerset.x-k8s.io/v1", "kind": "LeaderWorkerSet", "metadata": metadata, "spec": spec}


def network_policy(metadata: _Yaml, ports: Mapping[str, int]) -> _Yaml:
    """Returns a NetworkPolicy that opens the server's ports to all, and those of its ranks only to its own pods."""
    own_pods = {"matchLabels": metadata["labels"]}
    ingress = [{"ports": [{"port": port} for port in ports.values()]}, {"from": [{"podSelector": own_pods}]}]
    spec = {"podSelector": own_pods, "policyTypes": ["Ingress"], "ingress": ingress}
    return {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec}
