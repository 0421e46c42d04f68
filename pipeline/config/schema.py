"""Every setting, with its type, its range and the value it has when no file gives one."""

import ipaddress
import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta

from pipeline.spec.base import Dtype, Frozen, Positive
from pipeline.spec.model import Layout
from pipeline.spec.work import Generation

# Each module or package in backends/ is one. They are listed, not imported, since they import this module.
BACKEND_NAMES = tuple(module.name for module in pkgutil.iter_modules([str(Path(__file__).parents[1] / "backends")]))
if TYPE_CHECKING:
    BackendName = str
else:
    BackendName = Literal[BACKEND_NAMES]

Auto = Literal["auto"]
Name = Annotated[str, Meta(min_length=1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Bound = Annotated[float, Meta(ge=0, le=1e9)]
Amount = Annotated[float, Meta(gt=0, le=1e6)]


class ModelSettings(Frozen, frozen=True):
    source: Name | None = None
    revision: Name | None = None
    tokenizer: Name | None = None
    adapter: Name | None = None
    weights: Literal["pretrained", "random"] = "pretrained"
    trust_remote_code: bool = False
    variant: Name = "auto"
    shape: dict[str, Any] | None = None


class DtypeSettings(Frozen, frozen=True):
    compute: Auto | Dtype = "auto"
    weights: Auto | Literal["int8", "int4"] = "auto"
    group_size: Auto | Literal[16, 32, 64, 128, 256] = "auto"
    method: Literal["search", "round"] = "search"


class LimitSettings(Frozen, frozen=True):
    max_batch_size: Auto | Positive = "auto"
    max_input_len: Auto | Positive = "auto"
    max_seq_len: Auto | Literal["max"] | Annotated[int, Meta(ge=2)] = "auto"
    max_beam_width: Auto | Positive = "auto"


class BackendSettings(Frozen, frozen=True):
    name: Auto | BackendName = "auto"
    library: Auto | Literal["tensorrt", "rtx"] = "auto"
    cuda_graphs: bool = True
    prompt_logits: bool = True
    options: dict[str, Any] | None = None


class HardwareSettings(Frozen, frozen=True):
    name: Name = "auto"
    sm: Annotated[int, Meta(ge=10, le=999)] | None = None
    count: Auto | Positive = "auto"
    memory_gib: Auto | Amount = "auto"


class LaunchSettings(Frozen, frozen=True):
    name: Literal["local", "hosts", "slurm"] = "local"
    devices: tuple[Annotated[int, Meta(ge=0)], ...] = ()
    threads: Auto | Annotated[int, Meta(ge=1, le=1024)] = "auto"
    stall_timeout_s: Amount = 600.0
    address: Name = "auto"
    # Only for a list of hosts.
    hosts: str | tuple[Name, ...] | None = None
    hostfile: Name | None = None
    ssh: Name = "ssh"
    forward: str | tuple[Name, ...] | None = None
    # Only for Slurm.
    nodes: Auto | Positive = "auto"
    account: Name | None = None
    partition: Name | None = None
    time: Name | None = None
    gpu_type: Name | None = None
    sbatch: str | tuple[Name, ...] | None = None
    pmi: Name = "auto"
    detach: bool = False


_Requests = Annotated[int, Meta(ge=1, le=1_000_000)]


class EvaluateSettings(Frozen, frozen=True):
    parity: Auto | bool = "auto"
    max_prompts: Positive = 4
    max_tokens: Positive = 64
    min_top1_agreement: Auto | Share = "auto"
    max_kl: Auto | Bound = "auto"
    max_logit_error: Auto | Bound = "auto"
    max_rounded_kl: Auto | Bound | None = "auto"

    text: Name | None = None
    window: Auto | Annotated[int, Meta(ge=2)] = "auto"
    stride: Auto | Positive = "auto"

    tasks: tuple[Name, ...] = ()
    task_limit: Positive | None = None
    num_fewshot: Annotated[int, Meta(ge=0, le=1000)] | None = None

    speed: bool = True
    repeats: Auto | Annotated[int, Meta(ge=1, le=1000)] = "auto"
    input_len: Positive | None = None
    output_len: Positive | None = None
    concurrency: _Requests | None = None
    arrival_rate: Annotated[float, Meta(ge=0.001, le=1e6)] | None = None
    requests: _Requests | None = None
    warmup: Auto | Annotated[int, Meta(ge=0, le=1_000_000)] = "auto"

    baseline: Name | None = None
    tolerance: Auto | Bound = "auto"
    tolerances: dict[Name, Bound] | None = None


Port = Annotated[int, Meta(ge=0, le=65535)]  # 0 takes any free one


class ServeSettings(Frozen, frozen=True):
    name: Literal["openai", "triton"] = "openai"
    host: Name = "127.0.0.1"
    port: Port = 8000
    allow_unauthenticated: bool = False
    max_queue: Annotated[int, Meta(ge=0, le=65536)] = 256
    max_body_mib: Annotated[float, Meta(gt=0, le=256)] = 4.0
    drain_timeout_s: Amount = 120.0
    export_dir: Name | None = None
    # For the OpenAI-style server.
    model_name: Name | None = None
    # For Triton.
    grpc_port: Auto | Port = "auto"
    metrics_port: Port | None = None
    tritonserver: Name | None = None
    repository: Name | None = None

    @property
    def needs_key(self) -> bool:
        try:
            local = ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            local = self.host == "localhost"
        return not local and not self.allow_unauthenticated


class SelectSettings(Frozen, frozen=True):
    objective: Name = "output_tokens_per_s_per_device"
    prefer: Auto | Literal["highest", "lowest"] = "auto"
    # Bounds, by the name of the metric.
    min: dict[Name, float] | None = None
    max: dict[Name, float] | None = None


PromptFormat = Literal["auto", "lines", "whole", "json", "jsonl", "csv"]
Overflow = Literal["error", "keep_start", "keep_end"]


class PromptSettings(Frozen, frozen=True):
    text: str | None = None
    file: Name | None = None
    format: PromptFormat = "auto"
    column: Name | None = None
    chat: Auto | bool = "auto"
    overflow: Overflow = "error"

    @property
    def given(self) -> bool:
        return self.text is not None or self.file is not None


class Settings(Frozen, frozen=True):
    model: ModelSettings = ModelSettings()
    parallel: Layout = Layout()
    dtype: DtypeSettings = DtypeSettings()
    limits: LimitSettings = LimitSettings()
    backend: BackendSettings = BackendSettings()
    hardware: HardwareSettings = HardwareSettings()
    launch: LaunchSettings = LaunchSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    serve: ServeSettings = ServeSettings()
    prompts: PromptSettings = PromptSettings()
    generation: Generation = Generation()
    select: SelectSettings = SelectSettings()
    output_dir: Name = "outputs"
    cache_dir: Name = "${output_dir}/cache"
    engine: Name | None = None


# Sections that have presets in conf/.
GROUPS = ("model", "parallel", "dtype", "limits", "backend", "hardware", "launch", "evaluate", "serve")

# Taken as typed everywhere: never parsed, swept or interpolated.
TEXT_KEYS = frozenset({"prompts.text", "prompts.column", "generation.stop", "serve.model_name"})
TEXT_KEYS |= {f"launch.{name}" for name in ("hosts", "forward", "address")}
TEXT_KEYS |= {f"launch.{name}" for name in ("account", "partition", "time", "gpu_type", "sbatch")}

# Files and folders that are read. A recipe may give them relative to itself.
INPUT_KEYS = frozenset({"model.source", "model.tokenizer", "model.adapter", "prompts.file", "engine"})
INPUT_KEYS |= {"evaluate.text", "evaluate.baseline", "launch.hostfile"}

# Taken as typed on the command line, but swept at commas under -m, and interpolated in YAML.
PATH_KEYS = INPUT_KEYS | {"model.revision", "output_dir", "cache_dir", "launch.ssh"}
PATH_KEYS |= {"serve.export_dir", "serve.repository", "serve.tritonserver"}

DTYPE_ALIASES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
