"""Writes what vLLM needs to serve a plan elsewhere: its --config file, a script, the guard and any local model."""

import json
import shlex
import shutil
from pathlib import Path

import yaml
from msgspec.structs import replace

from pipeline.backends.exporter import ServerImage, StartScript, write_script
from pipeline.backends.published import copy_local_model, local_model_folder, uses_preset_shape
from pipeline.backends.vllm import deployment, server
from pipeline.backends.vllm.arguments import Flags, command_words, engine_flags
from pipeline.backends.vllm.nodes import Master, node_flags
from pipeline.config import Config, settings_of
from pipeline.guard.access import API_KEY_VARIABLE
from pipeline.models import tokenizer
from pipeline.spec.plan import Plan
from pipeline.store.cache import MANIFEST
from pipeline.text import pluralize

CONFIG_FILE = "vllm.yaml"

_MODEL_FOLDER = "model"
_OPTION_FILES_FOLDER = "files"
# The options that may name a file which decides the answers. Others, such as a TLS key, are not ours to copy.
_COPIED_OPTIONS = ("chat-template", "tool-parser-plugin", "reasoning-parser-plugin")
_IMAGE_USER = "2000:0"  # the user other than root that vLLM's image is prepared for

_SCRIPT = """\
#!/bin/sh
# Starts vLLM with the flags in vllm.yaml. More may follow, as in: ./serve.sh --port 9000
# Set VLLM if the `vllm` program is not on PATH.
{needs}
set -eu
cd "$(dirname "$(readlink -f "$0")")"
{key_check}
# vllm.yaml loads {guard}, which checks {key_variable} on every route but /health.
export PYTHONPATH="$PWD${{PYTHONPATH:+:$PYTHONPATH}}"
{exports}
{nodes}exec "${{VLLM:-vllm}}" serve --config {config_file}{more_flags} "$@"
"""
_KEY_CHECK = """
host={host}
previous=
for word in "$@"; do
    case $word in --host=*) host=${{word#*=}} ;; esac
    case $previous in --host) host=$word ;; esac
    previous=$word
done
case $host in
    127.* | ::1 | localhost) ;;
    *) : "${{{key_variable}:?is needed, because this server lets other machines in}}" ;;
esac
"""
_NODES = """
# Run this on each of the {num_nodes} nodes. A LeaderWorkerSet sets the LWS_ variables. Clients connect to node 0.
NODE_RANK=${{NODE_RANK:-${{LWS_WORKER_INDEX:?or NODE_RANK is needed: this node, counted from 0}}}}
MASTER_ADDR=${{MASTER_ADDR:-${{LWS_LEADER_ADDRESS:?or MASTER_ADDR is needed: the address of node 0}}}}
if [ "$NODE_RANK" = 0 ]; then
    set -- {leader} "$@"
else
    set -- {worker} "$@"
fi
"""


def command(plan: Plan) -> str:
    """Returns the `vllm serve` command that a plan shows. An export adds the server's own flags to it."""
    model = plan.stages["build"].path or plan.source.name
    return shlex.join(["vllm", "serve", model, *command_words(deployment.deployed_engine_flags(plan))])


def image(plan: Plan) -> ServerImage:
    """Returns vLLM's own image at the planned release, and how a container of it starts the export."""
    repository = "vllm/vllm-openai" if plan.device.is_gpu else "vllm/vllm-openai-cpu"
    return ServerImage(
        name=f"{repository}:v{_release(plan)}",
        user=_IMAGE_USER,
        cache_variables=("TRITON_CACHE_DIR", "VLLM_CACHE_ROOT"),
        pod_ip_variable="VLLM_HOST_IP",
        uses_tls=deployment.uses_tls(deployment.deployed_engine_flags(plan)),
        node_variables=("NODE_RANK", "MASTER_ADDR") if _num_nodes(plan) > 1 else (),
    )


def write(plan: Plan, config: Config, folder: Path) -> StartScript:
    """Writes serve.sh, vllm.yaml, the guard and any local model, and returns the script with its needs.

    `plan.launch.ranks_per_host` decides the number of nodes.
    """
    serve = config.settings.serve
    guard_class, *other_middleware = deployment.middleware_classes(plan)
    flags = _write_model(plan, folder) | {"host": serve.host, "port": serve.port, "middleware": guard_class}
    flags |= deployment.serving_flags(plan, config)
    flags |= _copy_option_files(flags, folder)
    (folder / CONFIG_FILE).write_text(_config_text(flags), encoding="utf-8")
    deployment.write_guard(plan, config, folder)

    key_check = ""
    if not serve.allow_unauthenticated:
        key_check = _KEY_CHECK.format(host=shlex.quote(serve.host), key_variable=API_KEY_VARIABLE)
    script = StartScript("serve.sh", (*_machine_needs(plan), *_path_needs(flags, folder)))
    write_script(
        folder,
        script,
        _SCRIPT,
        key_check=key_check,
        guard=deployment.GUARD_PACKAGE,
        key_variable=API_KEY_VARIABLE,
        exports="\n".join(f"export {name}={shlex.quote(value)}" for name, value in _environment(plan).items()),
        nodes=_nodes_script(plan),
        config_file=CONFIG_FILE,
        more_flags="".join(f" --middleware {shlex.quote(name)}" for name in other_middleware),  # a file takes only one
    )
    return script


def _release(plan: Plan) -> str:
    return plan.engine.versions["vllm"].partition("+")[0]


def _num_nodes(plan: Plan) -> int:
    return plan.total_ranks // plan.launch.ranks_per_host


def _write_model(plan: Plan, folder: Path) -> Flags:
    """Copies a model that is not on the hub, and any tokenizer of another. Returns the flags that name them."""
    settings = settings_of(plan)
    built = plan.stages["build"].path
    copy = folder / _MODEL_FOLDER
    flags: Flags = {"model": f"./{_MODEL_FOLDER}"}
    if built:
        copy_local_model(Path(built), copy)
        (copy / MANIFEST).unlink(missing_ok=True)  # it has the paths of this machine
        return flags

    if uses_preset_shape(settings):
        copy.mkdir()
        local_model_folder(plan, copy)
    elif Path(plan.source.name).is_absolute():
        copy_local_model(Path(plan.source.name), copy)
    else:
        flags = {"model": plan.source.name, "revision": plan.source.revision}
        if settings.model.trust_remote_code:
            flags["code-revision"] = plan.source.revision
    if settings.model.tokenizer:
        tokenizer.write_files(plan.tokenizer_files, folder)
        flags["tokenizer"] = f"./{tokenizer.FOLDER}"
    return flags


def _copy_option_files(flags: Flags, folder: Path) -> Flags:
    """Copies the local templates, plugins, draft and adapters that the flags name. Returns those flags, changed."""
    changed: Flags = {}
    for name in _COPIED_OPTIONS:
        if _is_local_path(flags.get(name)):
            changed[name] = _copy_into_export(Path(flags[name]), folder, name + Path(flags[name]).suffix)

    speculation = flags.get("speculative-config")
    if isinstance(speculation, dict) and _is_local_path(speculation.get("model")):
        draft = _copy_into_export(Path(speculation["model"]), folder, "draft")
        changed["speculative-config"] = speculation | {"model": draft}

    modules = flags.get("lora-modules")
    if isinstance(modules, list):
        changed["lora-modules"] = []
        for number, module in enumerate(modules):
            name, _, path = str(module).partition("=")
            if _is_local_path(path):
                module = f"{name}={_copy_into_export(Path(path), folder, f'adapter-{number}')}"
            changed["lora-modules"].append(module)
    return changed


def _is_local_path(value: object) -> bool:
    """Returns whether the value is the path of a file or folder on this machine, and not text such as a template."""
    try:
        return isinstance(value, str) and bool(value) and Path(value).exists()
    except (OSError, ValueError):
        return False


def _copy_into_export(source: Path, folder: Path, name: str) -> str:
    """Copies a file, or a folder's files, and returns the copy's path as serve.sh sees it."""
    copy = folder / _OPTION_FILES_FOLDER / name
    copy.parent.mkdir(exist_ok=True)
    if source.is_dir():
        copy_local_model(source, copy)
    else:
        shutil.copyfile(source, copy)
    return f"./{_OPTION_FILES_FOLDER}/{name}"


def _config_text(flags: Flags) -> str:
    """Returns the text of the --config file.

    `vllm serve` skips an entry that is false, so `no-NAME: true` turns a switch off. It passes null, and a mapping
    inside a list, through Python's `str`, which its own parser cannot read.
    """
    config: Flags = {}
    for name, value in flags.items():
        if value is False:
            config[f"no-{name}"] = True
        elif isinstance(value, list):
            config[name] = [json.dumps(item) if isinstance(item, dict) else item for item in value]
        elif value is not None:
            config[name] = value
    text: str = yaml.safe_dump(config, sort_keys=False)  # in ASCII, since vLLM reads it in the locale's encoding
    return text


def _environment(plan: Plan) -> dict[str, str]:
    """Returns the variables that serve.sh sets. This machine's choice of GPUs is not among them."""
    env = server.server_env(replace(plan, launch=replace(plan.launch, devices=()))) | deployment.guard_env(plan)
    if _num_nodes(plan) == 1:
        return env | server.LOOPBACK_ENV
    return {name: value for name, value in env.items() if name not in server.LOOPBACK_ENV}


def _nodes_script(plan: Plan) -> str:
    """Returns the part of serve.sh that gives each node its flags, which is empty for one node."""
    num_nodes = _num_nodes(plan)
    if num_nodes == 1:
        return ""
    master = Master('"$MASTER_ADDR"')
    worker_flags = node_flags(plan, num_nodes, '"$NODE_RANK"', master)
    if "api-server-count" in engine_flags(plan):  # a headless node refuses any other number
        worker_flags["api-server-count"] = 0
    return _NODES.format(
        num_nodes=num_nodes,
        leader=" ".join(command_words(node_flags(plan, num_nodes, 0, master))),
        worker=" ".join(command_words(worker_flags)),
    )


def _machine_needs(plan: Plan) -> list[str]:
    """Returns the software and hardware that serve.sh needs, each as a phrase."""
    if plan.device.is_gpu:
        needs = [f"vLLM {_release(plan)}", pluralize(plan.launch.ranks_per_host, "GPU")]
    else:
        needs = [f"vLLM {_release(plan)}, built for the CPU"]
    if _num_nodes(plan) > 1:
        needs.append(f"{_num_nodes(plan)} such nodes on a private network, since ranks do not check who connects")
    return needs


def _path_needs(flags: Flags, folder: Path) -> list[str]:
    """Returns a phrase for each flag that names a path which the export does not hold."""
    needs = []
    for name, value in flags.items():
        if not isinstance(value, str) or name == "root-path":
            continue
        is_outside = value.startswith(("./", "../")) and not (folder / value).exists()
        if value.startswith("/") or is_outside:
            needs.append(f"{value}, which --{name} names and the export does not hold")
    return needs
