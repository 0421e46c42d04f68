"""Writes kubernetes.yaml: a Deployment or a LeaderWorkerSet, and a Service, sized from the Plan."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from pipeline.backends import ServerImage, backend_server, get_backend
from pipeline.config.schema import ServeSettings
from pipeline.guard.access import API_KEY_VARIABLE
from pipeline.serve.export.container import KERNEL_CACHE_DIR, NOBODY_UID, container_requirements
from pipeline.serve.export.launch import is_leader_mode
from pipeline.serve.export.leader_worker_set import LEADER_LABELS, leader_worker_set, network_policy
from pipeline.serve.ports import configured_ports
from pipeline.spec.plan import Plan
from pipeline.text import GIB, MIB

_Yaml = dict[str, Any]

_MANIFEST_FILE = "kubernetes.yaml"
_GPU_RESOURCE = "nvidia.com/gpu"  # also the prefix of GPU Feature Discovery's labels
_HUB_CACHE_DIR = "/cache"
_PORT_NAMES = {"port": "http", "grpc_port": "grpc", "metrics_port": "metrics"}
_HEALTH_PATHS = {"openai": "/health", "triton": "/v2/health/ready"}
_MAX_NAME_CHARS = 48

# What a pod needs beyond the Plan's forecast for each rank.
_MEMORY_HEADROOM = 1.25  # a pod that exceeds its limit is killed
_FRONTEND_BYTES = {"openai": GIB, "triton": 2 * GIB}  # the driver and the server, tokenizing the largest request
_BACKEND_SERVER_BYTES = 3 * GIB  # for each replica, an API server and a scheduler, which both import torch
_HOST_BYTES_PER_GPU = 4 * GIB  # host memory for CUDA's libraries
_MPI_SHM_BYTES_PER_RANK = 64 * MIB
_NCCL_SHM_BYTES_PER_RANK = GIB
_TRITON_SHM_BYTES = 256 * MIB
_CORES_PER_GPU = 2
_WEIGHT_COPIES_IN_BUILD = 3
# A node's GPU must have this share of the planned GPU's memory. Drivers and ECC change what the same card reports.
_MIN_GPU_MEMORY_SHARE = 0.95

_PROBE_PERIOD_S = 10
_PROBE_TIMEOUT_S = 5
_LOAD_TIMEOUT_S = 600
_FIRST_START_TIMEOUT_S = 3600  # the start time allowed to a pod that must build or download first
_PULL_TIMEOUT_S = 1800  # the time to find a node and pull the image, before the startup probe begins
_PRE_STOP_SLEEP_S = 5  # a pod is told to stop before every node has stopped sending it requests


class Pod(NamedTuple):
    """A server's pod: its names, how many of it run, and the resources of each."""

    name: str
    image: str
    num_pods: int
    num_gpus: int
    num_cores: int
    memory_mib: int
    shm_mib: int  # the size of /dev/shm, which memory_mib includes
    num_nodes: int = 1  # the pods over which one server's ranks are spread
    base_image: ServerImage | None = None  # set if the pod runs a backend's own server

    def docker_flags(self) -> list[str]:
        """Returns the flags that give `docker run` the same GPUs and shared memory."""
        shm_flag = f"--shm-size {self.shm_mib}m"
        if self.num_gpus:
            return [f"--gpus {self.num_gpus}", shm_flag]
        return [shm_flag]

    @property
    def secret_name(self) -> str:
        """Returns the name of the Secret that holds the API key and the hub token."""
        return f"{self.name}-keys"


def plan_pod(plan: Plan, settings: ServeSettings, image_tag: str) -> Pod:
    """Returns the pod that serves the plan, with its GPUs, cores and memory sized from the plan's forecast.

    The memory forecast of each rank already includes the draft.
    """
    if is_leader_mode(plan, settings):  # no driver of ours is there to share requests among replicas
        num_pods = plan.replicas
        replicas_per_pod = 1
    else:
        num_pods = 1
        replicas_per_pod = plan.replicas
    server = backend_server(plan.engine)
    num_nodes = plan.total_ranks // plan.launch.ranks_per_host if server else 1
    num_ranks = replicas_per_pod * plan.world_size // num_nodes

    if plan.device.is_gpu:
        num_gpus = num_ranks
        num_cores = num_ranks * _CORES_PER_GPU
        # Weights pass through the host on their way to the GPU.
        weight_copies = _WEIGHT_COPIES_IN_BUILD if _builds_on_start(plan) else 1
        rank_bytes = replicas_per_pod * weight_copies * _weight_bytes(plan) // num_nodes
        rank_bytes += num_ranks * _HOST_BYTES_PER_GPU
    else:
        num_gpus = 0
        num_cores = num_ranks * plan.launch.threads
        rank_bytes = replicas_per_pod * sum(rank.memory.total for rank in plan.ranks) // num_nodes

    shm_bytes = _shm_bytes(plan, settings, num_ranks)
    frontend_bytes = _FRONTEND_BYTES[settings.name]
    if server:
        frontend_bytes = _BACKEND_SERVER_BYTES * plan.replicas
        shm_bytes = num_ranks * _NCCL_SHM_BYTES_PER_RANK  # its ranks also pass their batches there
    memory_mib = math.ceil((rank_bytes * _MEMORY_HEADROOM + frontend_bytes + shm_bytes) / MIB)
    name = _resource_name(settings.model_name or plan.source.title.rpartition("/")[2])
    return Pod(
        name=name,
        image=f"{name}:{image_tag}",
        num_pods=num_pods,
        num_gpus=num_gpus,
        num_cores=num_cores,
        memory_mib=memory_mib,
        shm_mib=shm_bytes // MIB,
        num_nodes=num_nodes,
        base_image=server.image(plan) if server else None,
    )


def _shm_bytes(plan: Plan, settings: ServeSettings, num_ranks: int) -> int:
    """Returns the size of /dev/shm that a pod with this many ranks needs."""
    uses_nccl = plan.device.is_gpu and plan.world_size > 1
    bytes_per_rank = _NCCL_SHM_BYTES_PER_RANK if uses_nccl else _MPI_SHM_BYTES_PER_RANK
    triton_bytes = _TRITON_SHM_BYTES if settings.name == "triton" else 0
    return num_ranks * bytes_per_rank + triton_bytes


def _weight_bytes(plan: Plan) -> int:
    """Returns the size of one replica's weights."""
    return sum(rank.memory.weights for rank in plan.ranks)


def _builds_on_start(plan: Plan) -> bool:
    """Returns whether the container must build the engine before it can serve."""
    return get_backend(plan.engine.backend).builder is not None and not plan.stages["build"].path


def _downloads_on_start(plan: Plan) -> bool:
    """Returns whether the container must download the model from the hub before it can serve."""
    loads_published_model = get_backend(plan.engine.backend).builder is None and not plan.stages["build"].path
    return loads_published_model and bool(plan.source.revision) and not plan.source.adapter


def _start_timeout_s(plan: Plan) -> int:
    """Returns how long a pod may take to start: longer if it may have to download, build or compile the engine."""
    if plan.stages["build"].path and not backend_server(plan.engine):
        return _LOAD_TIMEOUT_S
    return _FIRST_START_TIMEOUT_S


def _resource_name(model_name: str) -> str:
    """Returns a name that is valid for a Service, an image and, with a suffix, a Secret."""
    name = re.sub(r"[^a-z0-9]+", "-", model_name.lower()).strip("-")
    if not name[:1].isalpha():
        name = f"model-{name}"
    return name[:_MAX_NAME_CHARS].rstrip("-")


def write_kubernetes_manifest(plan: Plan, settings: ServeSettings, pod: Pod, folder: Path) -> None:
    """Writes kubernetes.yaml, which begins with the steps that deploy it."""
    labels = {"app.kubernetes.io/name": pod.name}
    metadata: _Yaml = {"name": pod.name, "labels": labels}
    ports = {_PORT_NAMES[name]: port for name, port in configured_ports(settings).items()}
    template = {"metadata": {"labels": labels}, "spec": _pod_spec(plan, settings, pod, ports)}

    if pod.num_nodes > 1:
        # The LeaderWorkerSet makes a headless Service under its own name.
        service = _service(metadata | {"name": f"{pod.name}-api"}, labels | LEADER_LABELS, ports)
        documents = [leader_worker_set(metadata, template, pod.num_nodes), service]
    else:
        documents = [_deployment(plan, pod, metadata, template), _service(metadata, labels, ports)]
    if pod.base_image:  # its ranks listen on every address, and check no key
        documents.append(network_policy(metadata, ports))
    text = _header_comment(pod) + yaml.dump_all(documents, Dumper=_NoAliasDumper, sort_keys=False)
    (folder / _MANIFEST_FILE).write_text(text, encoding="utf-8")


def _deployment(plan: Plan, pod: Pod, metadata: _Yaml, template: _Yaml) -> _Yaml:
    """Returns the Deployment of a pod's template."""
    spec: _Yaml = {"replicas": pod.num_pods, "progressDeadlineSeconds": _PULL_TIMEOUT_S + _start_timeout_s(plan)}
    if pod.num_gpus:  # by default the new pod starts first, and would wait forever for the old pod's GPUs
        spec["strategy"] = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
    spec["selector"] = {"matchLabels": metadata["labels"]}
    spec["template"] = template
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}


def _service(metadata: _Yaml, selector: Mapping[str, str], ports: Mapping[str, int]) -> _Yaml:
    """Returns the Service for these ports of the selected pods."""
    service_ports = [{"name": name, "port": port, "targetPort": name} for name, port in ports.items()]
    spec = {"selector": selector, "ports": service_ports}
    return {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}


class _NoAliasDumper(yaml.SafeDumper):
    """Writes a repeated value out in full. People edit this file, and an anchor would tie two places together."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _header_comment(pod: Pod) -> str:
    """Returns the comment that tells the user how to deploy the manifest."""
    create_secret = f"kubectl create secret generic {pod.secret_name} --from-file=api-key=/dev/stdin"
    lines = [
        "Push the Dockerfile's image to your registry, and put its name in `image`. Then:",
        f'  printf %s "${API_KEY_VARIABLE}" | {create_secret}',
        f"  kubectl apply --filename {_MANIFEST_FILE}",
    ]
    if pod.num_nodes > 1:
        lines.append("The cluster needs the LeaderWorkerSet controller: https://github.com/kubernetes-sigs/lws")
    elif pod.num_gpus:
        lines.append(
            "An update stops a pod before it starts the next. With spare GPUs, set maxSurge: 1, maxUnavailable: 0."
        )
    return "".join(f"# {line}\n" for line in lines)


def _pod_spec(plan: Plan, settings: ServeSettings, pod: Pod, ports: Mapping[str, int]) -> _Yaml:
    """Returns the `spec` of the pod's template."""
    volumes: list[_Yaml] = [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": f"{pod.shm_mib}Mi"}}]
    volumes += [{"name": name, "emptyDir": {}} for name in _cache_volumes(plan)]
    spec: _Yaml = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": math.ceil(settings.drain_timeout_s) + _PRE_STOP_SLEEP_S + _PROBE_PERIOD_S,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": NOBODY_UID,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [_container_spec(plan, settings, pod, ports)],
        "volumes": volumes,
    }
    if pod.base_image:
        user, _, group = pod.base_image.user.partition(":")
        spec["securityContext"] |= {"runAsUser": int(user), "runAsGroup": int(group)}
    if pod.num_gpus:
        spec["tolerations"] = [{"key": _GPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}]
        spec |= _node_constraints(plan)
    return spec


def _cache_volumes(plan: Plan) -> dict[str, str]:
    """Returns the mount path of each cache volume, by name. They outlive the container, so a restart is quicker."""
    volumes = {}
    if _downloads_on_start(plan):
        volumes["hub-cache"] = _HUB_CACHE_DIR
    if container_requirements(plan).compiles_kernels:
        volumes["kernel-cache"] = KERNEL_CACHE_DIR
    return volumes


def _node_constraints(plan: Plan) -> _Yaml:
    """Returns the `nodeSelector` and `affinity`, as needed, that put the pod only on GPUs that the server accepts.

    They use GPU Feature Discovery's labels.
    """
    gpu_support = get_backend(plan.engine.backend).gpu
    target = plan.engine.target
    constraints: _Yaml = {}
    must_exceed = {}  # the value that a node's label must exceed, by label

    if target:
        major, minor = divmod(target.sm, 10)
        selector = {f"{_GPU_RESOURCE}.compute.major": str(major), f"{_GPU_RESOURCE}.compute.minor": str(minor)}
        constraints["nodeSelector"] = selector
        if gpu_support.engine_is_tied and target.name:
            selector[f"{_GPU_RESOURCE}.product"] = _product_label(target.name)
            return constraints
    else:
        must_exceed[f"{_GPU_RESOURCE}.compute.major"] = gpu_support.min_sm // 10 - 1

    if not plan.device.uses_host_memory:  # a GPU that shares the host's memory has no such label
        largest_rank_bytes = max(rank.memory.total for rank in plan.ranks)
        min_bytes = max(largest_rank_bytes, _MIN_GPU_MEMORY_SHARE * (plan.device.memory or 0))
        must_exceed[f"{_GPU_RESOURCE}.memory"] = int(min_bytes) // MIB

    if must_exceed:
        expressions = [{"key": label, "operator": "Gt", "values": [str(value)]} for label, value in must_exceed.items()]
        required = {"nodeSelectorTerms": [{"matchExpressions": expressions}]}
        constraints["affinity"] = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
    return constraints


def _product_label(gpu_name: str) -> str:
    """Returns a GPU's name as GPU Feature Discovery spells it: `NVIDIA-L4` for `NVIDIA L4`."""
    return "-".join(re.sub(r"[^\w. -]", "", gpu_name, flags=re.ASCII).split())


def _container_spec(plan: Plan, settings: ServeSettings, pod: Pod, ports: Mapping[str, int]) -> _Yaml:
    """Returns the pod's one container."""
    env = [_env_from_secret(API_KEY_VARIABLE, pod, "api-key", optional=not settings.needs_key)]
    if _downloads_on_start(plan):
        env.append(_env_from_secret("HF_TOKEN", pod, "hf-token", optional=True))
        env.append({"name": "HF_HOME", "value": _HUB_CACHE_DIR})
    if pod.base_image and pod.num_nodes > 1:
        env.append({"name": pod.base_image.pod_ip_variable, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}})

    mount_paths = {"shm": "/dev/shm", **_cache_volumes(plan)}
    health = {"path": _HEALTH_PATHS[settings.name], "port": "http"}
    if pod.base_image and pod.base_image.uses_tls:
        health["scheme"] = "HTTPS"
    return {
        "name": "server",
        "image": pod.image,
        "ports": [{"name": name, "containerPort": port} for name, port in ports.items()],
        "env": env,
        "resources": _container_resources(plan, pod),
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in mount_paths.items()],
        "startupProbe": _health_probe(health, fail_after_s=_start_timeout_s(plan)),
        "readinessProbe": _health_probe(health, fail_after_s=2 * _PROBE_PERIOD_S),
        "livenessProbe": _health_probe(health, fail_after_s=6 * _PROBE_PERIOD_S),
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", str(_PRE_STOP_SLEEP_S)]}}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }


def _container_resources(plan: Plan, pod: Pod) -> _Yaml:
    """Returns the container's resource requests and limits."""
    requests = {"cpu": str(pod.num_cores), "memory": f"{pod.memory_mib}Mi"}
    limits = dict(requests)  # ranks on a CPU take their number of threads from the CPU limit
    if pod.num_gpus:
        del limits["cpu"]  # on a GPU it would only throttle them
        limits[_GPU_RESOURCE] = str(pod.num_gpus)

    if _downloads_on_start(plan) or _builds_on_start(plan):  # either one writes the weights to the node's disk
        requests["ephemeral-storage"] = f"{math.ceil(_weight_bytes(plan) * _MEMORY_HEADROOM / MIB)}Mi"
    return {"requests": requests, "limits": limits}


def _env_from_secret(variable: str, pod: Pod, key: str, *, optional: bool) -> _Yaml:
    """Returns an `env` entry that reads a variable from a key of the pod's Secret."""
    reference = {"name": pod.secret_name, "key": key, "optional": optional}
    return {"name": variable, "valueFrom": {"secretKeyRef": reference}}


def _health_probe(request: Mapping[str, str], fail_after_s: int) -> _Yaml:
    """Returns an HTTP probe that fails once the server has been unhealthy for `fail_after_s`."""
    return {
        "httpGet": request,
        "periodSeconds": _PROBE_PERIOD_S,
        "timeoutSeconds": _PROBE_TIMEOUT_S,
        "failureThreshold": fail_after_s // _PROBE_PERIOD_S,
    }
