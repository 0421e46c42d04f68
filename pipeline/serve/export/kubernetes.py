"""kubernetes.yaml: a Deployment and a Service, sized from the Plan."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from pipeline.backends import backend
from pipeline.config.schema import ServeSettings
from pipeline.serve.export.container import KERNEL_CACHE, NOBODY
from pipeline.serve.export.launch import triton_leads
from pipeline.serve.ports import API_KEY, port_numbers
from pipeline.spec.plan import Plan
from pipeline.text import GIB, MIB

MANIFEST = "kubernetes.yaml"
_GPU = "nvidia.com/gpu"
_HUB_CACHE = "/cache"
_PORT_NAMES = {"port": "http", "grpc_port": "grpc", "metrics_port": "metrics"}
_HEALTH = {"openai": "/health", "triton": "/v2/health/ready"}

# Allowances, beyond the Plan's forecast of each rank.
_HEADROOM = 1.25  # a pod that passes its limit is killed
_FRONT = {"openai": GIB, "triton": 2 * GIB}  # the driver and the server, while the largest request is tokenized
_GPU_RANK = 4 * GIB  # of the host, for CUDA's libraries
_SHARED = 64 * MIB  # for MPI's buffers, for each rank
_SHARED_NCCL = GIB  # for each GPU that talks to another
_SHARED_TRITON = 256 * MIB
_CORES_FOR_A_GPU = 2
_SAME_GPU_MEMORY = 0.95  # of the planned GPU's, since drivers and error correction change what a card reports
_PERIOD_S, _LOAD_S, _FIRST_START_S = 10, 600, 3600
_PULL_S = 1800  # to find a node and pull the image, before the startup probe begins
_UNROUTING_S = 5  # a pod is told to stop before every node has stopped sending it requests


class Pod(NamedTuple):
    name: str
    image: str
    copies: int
    gpus: int
    cores: int
    memory_mib: int
    shared_mib: int  # which counts towards its memory

    @property
    def docker_flags(self) -> list[str]:
        return [*[f"--gpus {self.gpus}"] * bool(self.gpus), f"--shm-size {self.shared_mib}m"]


def plan_pod(plan: Plan, settings: ServeSettings, tag: str) -> Pod:
    """Our driver shares requests among the replicas of one pod. Without it, each replica is a pod.

    The forecast of each rank includes the draft.
    """
    replicas, copies = (1, plan.replicas) if triton_leads(plan, settings) else (plan.replicas, 1)
    ranks, on_gpu = replicas * plan.world_size, plan.device.is_gpu
    shared = ranks * (_SHARED_NCCL if on_gpu and plan.world_size > 1 else _SHARED)
    shared += _SHARED_TRITON * (settings.name == "triton")
    if on_gpu:  # weights pass through the host on their way there, and a builder holds them twice more
        loaded = sum(rank.memory.weights for rank in plan.ranks) * (3 if _builds_on_start(plan) else 1)
        memory, cores = replicas * loaded + ranks * _GPU_RANK, ranks * _CORES_FOR_A_GPU
    else:
        memory, cores = replicas * sum(rank.memory.total for rank in plan.ranks), ranks * plan.launch.threads
    memory_mib = math.ceil((memory * _HEADROOM + _FRONT[settings.name] + shared) / MIB)
    name = _label(settings.model_name or plan.source.title.rpartition("/")[2])
    return Pod(name, f"{name}:{tag}", copies, ranks * on_gpu, cores, memory_mib, shared // MIB)


def _builds_on_start(plan: Plan) -> bool:
    return backend(plan.engine.backend).builds and not plan.stages["build"].path


def _downloads_on_start(plan: Plan) -> bool:
    return not backend(plan.engine.backend).builds and bool(plan.source.revision) and not plan.source.adapter


def _compiles_on_start(plan: Plan) -> bool:
    return backend(plan.engine.backend).stack(plan).compiles_kernels


def _start_timeout_s(plan: Plan) -> int:
    return _LOAD_S if plan.stages["build"].path else _FIRST_START_S


def _label(name: str) -> str:
    """A name that suits a Service, an image and, with a suffix, a Secret."""
    label = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    return (label if label[:1].isalpha() else f"model-{label}")[:48].rstrip("-")


def write_manifest(plan: Plan, settings: ServeSettings, pod: Pod, folder: Path) -> None:
    labels = {"app.kubernetes.io/name": pod.name}
    ports = {_PORT_NAMES[name]: number for name, number in port_numbers(settings).items()}
    template = {"metadata": {"labels": labels}, "spec": _pod_spec(plan, settings, pod, ports)}
    deployment: dict[str, Any] = {"replicas": pod.copies, "progressDeadlineSeconds": _PULL_S + _start_timeout_s(plan)}
    if pod.gpus:  # by default the new pod starts first, and would wait for ever for the old one's GPUs
        deployment["strategy"] = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
    specs = {
        ("apps/v1", "Deployment"): deployment | {"selector": {"matchLabels": labels}, "template": template},
        ("v1", "Service"): {
            "selector": labels,
            "ports": [{"name": name, "port": number, "targetPort": name} for name, number in ports.items()],
        },
    }
    documents = [
        {"apiVersion": version, "kind": kind, "metadata": {"name": pod.name, "labels": labels}, "spec": spec}
        for (version, kind), spec in specs.items()
    ]
    head = (
        "# Push the Dockerfile's image to your registry, and put its name in `image`. Then:\n"
        f'#   printf %s "${API_KEY}" | kubectl create secret generic {pod.name}-keys --from-file=api-key=/dev/stdin\n'
        f"#   kubectl apply --filename {MANIFEST}\n"
    )
    if pod.gpus:
        head += (
            "# An update stops a pod before it starts the next. With spare GPUs, set maxSurge: 1, maxUnavailable: 0.\n"
        )
    (folder / MANIFEST).write_text(head + yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False), encoding="utf-8")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        """People edit this file, and an anchor would tie two places together."""
        return True


def _pod_spec(plan: Plan, settings: ServeSettings, pod: Pod, ports: dict[str, int]) -> dict[str, Any]:
    spec: dict[str, Any] = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": math.ceil(settings.drain_timeout_s) + _UNROUTING_S + _PERIOD_S,
        "securityContext": {"runAsNonRoot": True, "runAsUser": NOBODY, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [_container(plan, settings, pod, ports)],
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": f"{pod.shared_mib}Mi"}}],
    }
    if pod.gpus:
        spec["tolerations"] = [{"key": _GPU, "operator": "Exists", "effect": "NoSchedule"}]
        spec |= _placement(plan)
    if _downloads_on_start(plan):  # a volume outlives the container, so a restart does not download again
        spec["volumes"].append({"name": "hub-cache", "emptyDir": {}})
    if _compiles_on_start(plan):
        spec["volumes"].append({"name": "kernel-cache", "emptyDir": {}})
    return spec


def _placement(plan: Plan) -> dict[str, Any]:
    """Returns the fields that keep the pod to GPUs that the server accepts, by GPU Feature Discovery's labels."""
    chosen, target = backend(plan.engine.backend), plan.engine.target
    placement: dict[str, Any] = {}
    above = {}
    if target:
        major, minor = divmod(target.sm, 10)
        placement["nodeSelector"] = {f"{_GPU}.compute.major": str(major), f"{_GPU}.compute.minor": str(minor)}
        if chosen.tied_to_gpu and target.name:
            placement["nodeSelector"][f"{_GPU}.product"] = _product_label(target.name)
            return placement
        if plan.device.uses_host_memory:
            return placement
    else:
        above[f"{_GPU}.compute.major"] = chosen.oldest_sm // 10 - 1
    if not plan.device.uses_host_memory:  # or its node has no such label
        needed = max(rank.memory.total for rank in plan.ranks)
        above[f"{_GPU}.memory"] = int(max(needed, _SAME_GPU_MEMORY * (plan.device.memory or 0))) // MIB
    expressions = [{"key": key, "operator": "Gt", "values": [str(value)]} for key, value in above.items()]
    required = {"nodeSelectorTerms": [{"matchExpressions": expressions}]}
    return placement | {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}}


def _product_label(gpu_name: str) -> str:
    """Returns `NVIDIA-L4` for `NVIDIA L4`."""
    return "-".join(re.sub(r"[^\w. -]", "", gpu_name, flags=re.ASCII).split())


def _container(plan: Plan, settings: ServeSettings, pod: Pod, ports: dict[str, int]) -> dict[str, Any]:
    def secret(variable: str, key: str, optional: bool) -> dict[str, Any]:
        source = {"name": f"{pod.name}-keys", "key": key, "optional": optional}
        return {"name": variable, "valueFrom": {"secretKeyRef": source}}

    def probe(patience_s: int) -> dict[str, Any]:
        timing = {"periodSeconds": _PERIOD_S, "timeoutSeconds": 5, "failureThreshold": patience_s // _PERIOD_S}
        return {"httpGet": {"path": _HEALTH[settings.name], "port": "http"}} | timing

    env = [secret(API_KEY, "api-key", optional=not settings.needs_key)]
    mounts = [{"name": "shm", "mountPath": "/dev/shm"}]
    if _downloads_on_start(plan):
        env += [secret("HF_TOKEN", "hf-token", optional=True), {"name": "HF_HOME", "value": _HUB_CACHE}]
        mounts.append({"name": "hub-cache", "mountPath": _HUB_CACHE})
    if _compiles_on_start(plan):
        mounts.append({"name": "kernel-cache", "mountPath": KERNEL_CACHE})
    # Ranks on a CPU take their threads from its limit. On a GPU a limit would only throttle them.
    needed = {"cpu": str(pod.cores), "memory": f"{pod.memory_mib}Mi"}
    limits = {"memory": needed["memory"], _GPU: str(pod.gpus)} if pod.gpus else dict(needed)
    if _downloads_on_start(plan) or _builds_on_start(plan):  # either writes the weights to the node's disk
        weights = sum(rank.memory.weights for rank in plan.ranks)
        needed["ephemeral-storage"] = f"{math.ceil(weights * _HEADROOM / MIB)}Mi"
    return {
        "name": "server",
        "image": pod.image,
        "ports": [{"name": name, "containerPort": number} for name, number in ports.items()],
        "env": env,
        "resources": {"requests": needed, "limits": limits},
        "volumeMounts": mounts,
        "startupProbe": probe(_start_timeout_s(plan)),
        "readinessProbe": probe(2 * _PERIOD_S),
        "livenessProbe": probe(6 * _PERIOD_S),
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", str(_UNROUTING_S)]}}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
