"""Every setting, with its type, its range and its default.

The comment after a field is its description in docs/reference/settings.md, which `make docs` writes.
"""

import math
import pkgutil
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta

from pipeline.errors import Problem, Refused
from pipeline.guard.access import is_loopback
from pipeline.spec.base import Dtype, Frozen, KvCache, Positive
from pipeline.spec.model import Layout
from pipeline.spec.work import Generation

# Each folder in backends/ is a backend. They are listed and not imported, since they import this module.
_BACKENDS_DIR = Path(__file__).parents[1] / "backends"
BACKEND_NAMES = tuple(module.name for module in pkgutil.iter_modules([str(_BACKENDS_DIR)]) if module.ispkg)
if TYPE_CHECKING:
    BackendName = str
else:
    BackendName = Literal[BACKEND_NAMES]

Auto = Literal["auto"]
Name = Annotated[str, Meta(min_length=1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Threshold = Annotated[float, Meta(ge=0, le=1e9)]
Amount = Annotated[float, Meta(gt=0, le=1e6)]
Rate = Annotated[float, Meta(ge=0.001, le=1e6)]


class ModelSettings(Frozen, frozen=True):
    """Which model to use, and where its files are."""

    source: Name | None = None  # The model's id on the Hugging Face hub, or its folder.
    revision: Name | None = None  # A branch, tag or commit on the hub; `null` keeps the copy already downloaded.
    tokenizer: Name | None = None  # Another hub id or folder to take the tokenizer from.
    adapter: Name | None = None  # A LoRA adapter to merge while converting.
    weights: Literal["pretrained", "random"] = "pretrained"  # `random` is for measuring speed and memory.
    trust_remote_code: bool = False  # Runs a tokenizer's own code; on `vllm` and `trtllm_torch`, a model's too.
    variant: Name = "auto"  # The version of Baichuan or ChatGLM, which their `config.json` does not name.
    shape: dict[str, Any] | None = None  # The fields of `config.json`, used if that file cannot be read.


class ParallelSettings(Frozen, frozen=True):
    """How the model is split over ranks, and how many replicas run."""

    tp: Auto | Positive = 1  # Tensor parallelism: the number of ranks that each layer is split across.
    pp: Auto | Positive = 1  # Pipeline parallelism: the number of stages that the layers are divided into.
    dp: Auto | Annotated[int, Meta(ge=1, le=256)] = 1  # Data parallelism: the number of replicas.
    ep: bool | Positive = False  # Expert parallelism: `true` divides whole experts over tp × dp ranks, on `vllm`.

    @property
    def is_auto(self) -> bool:
        """Returns whether the planner has yet to choose tp, pp or dp. Until then, an `auto` counts as 1."""
        return "auto" in (self.tp, self.pp, self.dp)

    @property
    def layout(self) -> Layout:
        """Returns the layout of one replica. An engine knows only that, so any number of replicas share an engine."""
        tp = 1 if self.tp == "auto" else self.tp
        pp = 1 if self.pp == "auto" else self.pp
        return Layout(tp, pp, ep=tp * self.replicas if self.has_ep else 1)

    @property
    def has_ep(self) -> bool:
        """Returns whether expert parallelism is asked for, as `true` or as its number of ranks."""
        return self.ep is True or self.ep > 1

    @property
    def replicas(self) -> int:
        """Returns `dp`, with `auto` counted as 1."""
        return 1 if self.dp == "auto" else self.dp


class DtypeSettings(Frozen, frozen=True):
    """The number types of the weights, the arithmetic and the KV cache."""

    compute: Auto | Dtype = "auto"  # The dtype of the checkpoint, and of the arithmetic on a GPU.
    weights: Auto | Literal["int8", "int4", "fp8"] = "auto"  # Quantizes the weights; `auto` leaves them as they are.
    group_size: Auto | Literal[16, 32, 64, 128, 256] = "auto"  # How many quantized weights share a scale.
    method: Literal["search", "round"] = "search"  # For int4: `search` tunes each group's scale; `round` does not.
    kv_cache: KvCache = "auto"  # `fp8` halves the KV cache of `vllm`, `trtllm` and `trtllm_torch`.


_PoolTokens = Annotated[int, Meta(ge=1, le=2**31 - 64)]  # slots in a pool are numbered in 32 bits


class LimitSettings(Frozen, frozen=True):
    """The largest work that the engine takes."""

    max_batch_size: Auto | Positive = "auto"  # The most requests that run at once. Others wait in a queue.
    max_input_len: Auto | Positive = "auto"  # The most tokens in a prompt.
    max_seq_len: Auto | Literal["max"] | Annotated[int, Meta(ge=2)] = "auto"  # The limit on prompt plus answer.
    max_beam_width: Auto | Positive = "auto"  # The most beams that a request may ask for.
    kv_cache_tokens: Auto | _PoolTokens = "auto"  # The size of a paged KV cache, in tokens; `auto` is what fits.


class SpeculateSettings(Frozen, frozen=True):
    """Speculative decoding."""

    name: Literal["off", "ngram", "self", "draft"] = "off"  # The method of speculative decoding.
    model: Name | None = None  # For `draft`: a smaller model with the same tokenizer, as a preset, hub id or folder.
    dtype: Auto | Literal["int4", "int8", "float"] = "auto"  # The draft's weight type; `auto` is the smallest.
    engine: Name | None = None  # An existing draft engine's folder, to use instead of building one.
    max_guesses: Annotated[int, Meta(ge=1, le=63)] = 11  # The most draft tokens in a step; fewer if that is faster.
    exact: bool = True  # `false` allows speculation on engines where it can change the output, such as int8.


class BackendSettings(Frozen, frozen=True):
    """Which backend builds and runs the engine, and its options."""

    name: Auto | BackendName = "auto"  # The backend; `auto` is the best one for the hardware.
    library: Auto | Literal["tensorrt", "rtx"] = "auto"  # For `tensorrt`: standard TensorRT, or TensorRT-RTX.
    command: Name = "vllm"  # For `vllm`: the program, which may be in an environment of its own.
    cuda_graphs: bool = True  # For `tensorrt`, `torch` and `vllm`: replays decode steps as CUDA graphs.
    prompt_logits: bool = True  # For `trtllm`: `false` builds a smaller engine, which cannot score text.
    options: dict[str, Any] | None = None  # More flags for `vllm serve` or `trtllm-build`, or arguments for `LLM`.


class HardwareSettings(Frozen, frozen=True):
    """The device to plan for, which need not be in this machine."""

    name: Name = "auto"  # The device to plan and build for; `auto` is this machine's.
    sm: Annotated[int, Meta(ge=10, le=999)] | None = None  # The GPU's compute capability, as 89 for 8.9.
    count: Auto | Positive = "auto"  # The number of GPUs on each host.
    memory_gib: Auto | Amount = "auto"  # The memory of one GPU, or of the host where the CPU computes.
    bandwidth_gb_s: Rate | None = None  # One GPU's memory bandwidth. A speed forecast needs it.
    float16_tflops: Rate | None = None  # The GPU's peak 16-bit TFLOPS, without sparsity. A forecast needs it.
    fp8_tflops: Rate | None = None  # The GPU's peak FP8 TFLOPS, if it has FP8.
    link: Literal["pcie", "nvlink"] = "pcie"  # The interconnect between the GPUs of a host.
    link_gb_s: Rate = 32.0  # The interconnect's bandwidth for one GPU, in one direction.
    nvlink_gpus: Positive | None = None  # The number of GPUs that NVLink joins across hosts, as in an NVL72 rack.
    network_gb_s: Rate = 3.0  # One GPU's bandwidth to other hosts, in one direction.
    price_per_hour: Amount | dict[str, Amount] | None = None  # A GPU's price, or a mapping: `{l4:0.7,h100:3}`.


class LaunchSettings(Frozen, frozen=True):
    """Where and how the ranks are started."""

    name: Literal["local", "hosts", "slurm"] = "local"  # Where the ranks run.
    devices: tuple[Annotated[int, Meta(ge=0)], ...] = ()  # The GPUs to use on each host, among the visible ones.
    threads: Auto | Annotated[int, Meta(ge=1, le=1024)] = "auto"  # CPU threads per rank; `auto` divides the cores.
    stall_timeout_s: Amount = 600.0  # The job is ended if no step finishes for this many seconds.
    address: Name = "auto"  # The driver's IPv4 address or name, as other hosts reach it.
    hosts: str | tuple[Name, ...] | None = None  # For `hosts`: `a,b`, or `a:4,b:4` with the most ranks for each.
    hostfile: Name | None = None  # For `hosts`: a file with one host a line, as `a`, `a:4` or `a slots=4`.
    ssh: Name = "ssh"  # For `hosts`: the program that runs a command on a host.
    forward: str | tuple[Name, ...] | None = None  # For `hosts`: more environment variables for the ranks, as `A,B`.
    nodes: Auto | Positive = "auto"  # For `slurm` and vLLM's export: the nodes; `auto` is as few as hold the ranks.
    account: Name | None = None  # For `slurm`: the account that is charged.
    partition: Name | None = None  # For `slurm`: the partition to queue in.
    time: Name | None = None  # For `slurm`: the time limit, as `"1:30:00"`.
    gpu_type: Name | None = None  # For `slurm`: the cluster's name for the GPU, as in `--gres=gpu:a100:2`.
    sbatch: str | tuple[Name, ...] | None = None  # For `slurm`: any other options, as `"--mem=64G --qos=short"`.
    pmi: Name = "auto"  # For `slurm`: the value of `srun --mpi`; `auto` is `pmi2` for MPICH, `pmix` for Open MPI.
    detach: bool = False  # For `slurm`: returns once the job is queued.


_RequestCount = Annotated[int, Meta(ge=1, le=1_000_000)]


class EvaluateSettings(Frozen, frozen=True):
    """The checks of accuracy and speed that follow a run."""

    parity: Auto | bool = "auto"  # Checks agreement with transformers; `auto` skips that where it cannot run.
    max_prompts: Positive = 4  # How many of the first prompts are compared with transformers.
    max_tokens: Positive = 64  # How many tokens of each answer are compared.
    min_top1_agreement: Auto | Share = "auto"  # The lowest `top1_agreement` that passes; `auto` is by dtype.
    max_kl: Auto | Threshold = "auto"  # The largest `kl` that passes; `auto` is by dtype.
    max_logit_error: Auto | Threshold = "auto"  # The largest logit (on vLLM, logprob) error; `auto` is by dtype.
    max_rounded_kl: Auto | Threshold | None = "auto"  # For int4: the largest `rounded_kl`; `null` skips the check.
    reference_device: Literal["auto", "cpu"] = "auto"  # Where transformers runs; `auto` prefers the run's GPU.

    expected: Name | None = None  # The prompt file's column of right answers; `null` takes `expected`, if it has one.
    scorers: tuple[Name, ...] = ("exact",)  # `exact`, `contains`, `number`, `json` or `FILE.py:FUNCTION`; `[]` is none.

    text: Name | None = None  # A text file whose perplexity is measured.
    window: Auto | Annotated[int, Meta(ge=2)] = "auto"  # The context length for perplexity and tasks.
    stride: Auto | Positive = "auto"  # Tokens from one window's start to the next; `auto` is the window less one.

    tasks: tuple[Name, ...] = ()  # lm-eval's tasks by name, or your own task files and folders.
    task_limit: Positive | None = None  # The number of documents scored in each task; `null` is all.
    num_fewshot: Annotated[int, Meta(ge=0, le=1000)] | None = None  # Few-shot examples in each task's prompts.
    task_chat: Auto | bool = "auto"  # Puts tasks through the chat template; `auto` does so for those that generate.

    speed: bool = True  # Measures latency, throughput and memory.
    repeats: Auto | Annotated[int, Meta(ge=1, le=1000)] = "auto"  # The number of timed passes.
    input_len: Positive | None = None  # Prompt tokens in a speed scenario; `null` is 128.
    output_len: Positive | None = None  # Answer tokens in a speed scenario; `null` is `generation.max_new_tokens`.
    concurrency: _RequestCount | None = None  # Requests in flight in a speed scenario; `null` is the batch size.
    arrival_rate: Rate | None = None  # Requests per second in a speed scenario, in place of `concurrency`.
    requests: _RequestCount | None = None  # Requests in each pass of a speed scenario.
    warmup: Auto | Annotated[int, Meta(ge=0, le=1_000_000)] = "auto"  # Untimed requests; `auto` is one batch.
    prefix_reuse: bool = False  # Lets timed requests use the prefix cache, including what earlier passes left.

    baseline: Name | None = None  # The folder of an earlier run to compare with. Worse metrics fail the run.
    tolerance: Auto | Threshold = "auto"  # How much worse than the baseline a metric may be, as a fraction.
    tolerances: dict[Name, Threshold] | None = None  # Tolerances for single metrics, as `{ttft_p99_ms: 0.5}`.


Port = Annotated[int, Meta(ge=0, le=65535)]


class ServeSettings(Frozen, frozen=True):
    """How an engine is served or exported."""

    name: Literal["openai", "triton"] = "openai"  # The server: an OpenAI-style endpoint, or Triton.
    host: Name = "127.0.0.1"  # The address to listen on; any but loopback needs an API key.
    port: Port = 8000  # The HTTP port; 0 takes any free one.
    allow_unauthenticated: bool = False  # Allows an address other than loopback with no API key.
    max_queue: Annotated[int, Meta(ge=0, le=65536)] = 256  # Sequences that may wait for a place in the batch.
    max_body_mib: Annotated[float, Meta(gt=0, le=256)] = 4.0  # The largest request, in MiB.
    drain_timeout_s: Amount = 120.0  # Seconds that a stopping server waits for running requests.
    export_dir: Name | None = None  # A new or empty folder for `pipeline export`; `null` is one in `outputs/exports`.
    skip_gate: bool = False  # Serves or exports a run that is `below_threshold` or `unchecked`.
    export_answers: bool = False  # Puts the run's prompts and answers in the export.
    model_name: Name | None = None  # For `openai`: the name that clients must ask for; `null` accepts any.
    allowed_hosts: tuple[Name, ...] = ()  # With no API key: more names that `Host` and `Origin` may have.
    client_timeout_s: Amount = 60.0  # For `openai`: seconds after which a client that has stalled is cut off.
    options: dict[str, Any] | None = None  # For `vllm`: flags that only the deployed server gets, and no run.
    grpc_port: Auto | Port = "auto"  # For `triton`: the gRPC port; `auto` is the one after `serve.port`.
    metrics_port: Port | None = None  # For `triton`: turns on Triton's own metrics, which need no API key.
    tritonserver: Name | None = None  # For `triton`: the program, if not the one on PATH or the private copy.
    repository: Name | None = None  # For `triton`: an export's `models` folder, used in place of a new one.

    @property
    def needs_key(self) -> bool:
        """Returns whether the server must have an API key to start."""
        return not is_loopback(self.host) and not self.allow_unauthenticated


class SelectSettings(Frozen, frozen=True):
    """How the best run of a sweep, or the layout for `parallel=auto`, is chosen."""

    objective: Name = "output_tokens_per_s_per_device"  # The metric that picks the best run.
    prefer: Auto | Literal["highest", "lowest"] = "auto"  # The better direction; `auto` is the metric's own.
    min: dict[Name, float] | None = None  # Lower bounds by metric, as `select.min.top1_agreement=0.9`.
    max: dict[Name, float] | None = None  # Upper bounds by metric, as `select.max.ttft_p90_ms=200`.

    def __post_init__(self) -> None:
        """Raises Refused if a bound is NaN."""
        for side, limits in (("min", self.min), ("max", self.max)):
            for metric, limit in (limits or {}).items():
                if math.isnan(limit):
                    key = f"select.{side}.{metric}"
                    raise Refused(Problem("can never be met", advice="Give a number", key=key, value="nan"))


class TrackSettings(Frozen, frozen=True):
    """The experiment tracker that runs are copied to."""

    name: Literal["none", "mlflow"] = "none"  # The experiment tracker that finished runs are copied to.
    uri: Name | None = None  # The tracker's address, without credentials; `null` is `MLFLOW_TRACKING_URI`.
    experiment: Name | None = None  # Created if missing; `null` is `MLFLOW_EXPERIMENT_NAME`, or else `pipeline`.
    answers: bool = False  # Sends prompts and answers to the tracker too.
    timeout_s: Amount = 20.0  # Seconds that logging may take, plus one for each point of a sweep that is logged.

    def __post_init__(self) -> None:
        """Raises Refused if `uri` may hold a secret, or has no scheme."""
        # Settings and commands are stored in many places, so a secret is kept out of them, and out of this message.
        if self.uri and re.match(r"(?!file:|sqlite:|[./]).*[@?]", self.uri, re.DOTALL):
            cause = "holds a user, a password or a query, and would be stored in the record"
            advice = (
                "Put that URI in MLFLOW_TRACKING_URI, or use MLFLOW_TRACKING_USERNAME and _PASSWORD, "
                "or MLFLOW_TRACKING_TOKEN"
            )
            raise Refused(Problem(cause, advice=advice, subject="track.uri"))
        if self.uri and re.fullmatch(r"[\w.-]+:\d+(/.*)?", self.uri):  # MLflow would take it for a folder
            fix = {"track.uri": f"http://{self.uri}"}
            raise Refused(Problem("has no scheme", [fix], key="track.uri", value=self.uri))


PromptFormat = Literal["auto", "lines", "whole", "json", "jsonl", "csv"]
Overflow = Literal["error", "keep_start", "keep_end"]


class PromptSettings(Frozen, frozen=True):
    """Where the prompts come from, and how they are formatted."""

    text: str | None = None  # One prompt, taken as typed.
    file: Name | None = None  # A file of prompts; `-` reads standard input.
    format: PromptFormat = "auto"  # The format of the file; `auto` goes by its name.
    column: Name | None = None  # The CSV column or JSON key that holds the prompt.
    ignore_columns: tuple[Name, ...] = ()  # Columns or keys of the file to leave out, as `[context,choices]`.
    chat: Auto | bool = "auto"  # Applies the chat template; `auto` does so where the tokenizer has one.
    system: str | None = None  # The system message of each conversation that has none, taken as typed.
    template_args: dict[str, Any] | None = None  # Variables for the chat template, such as `enable_thinking`.
    date: Name | None = None  # The day that a chat template prints, as `2025-01-31`; `null` is today.
    overflow: Overflow = "error"  # Whether a prompt that is too long is refused, or cut to its start or its end.

    @property
    def given(self) -> bool:
        """Returns whether the user gave any prompts."""
        return self.text is not None or self.file is not None


class Settings(Frozen, frozen=True):
    """All the settings, by section."""

    model: ModelSettings = ModelSettings()
    parallel: ParallelSettings = ParallelSettings()
    dtype: DtypeSettings = DtypeSettings()
    limits: LimitSettings = LimitSettings()
    speculate: SpeculateSettings = SpeculateSettings()
    backend: BackendSettings = BackendSettings()
    hardware: HardwareSettings = HardwareSettings()
    launch: LaunchSettings = LaunchSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    serve: ServeSettings = ServeSettings()
    prompts: PromptSettings = PromptSettings()
    generation: Generation = Generation()
    select: SelectSettings = SelectSettings()
    track: TrackSettings = TrackSettings()
    generation_config: bool = True  # `false` leaves out the penalties and sampling of `generation_config.json`.
    prefix_reuse: Auto | bool = "auto"  # Prefix caching: reuses the KV cache of a prefix that was seen before.
    name: Name | None = None  # What the run is called in its record, in reports and in `pipeline runs`.
    tags: dict[Name, str] | None = None  # Text to find the run by, as `tags.team=search`.
    output_dir: Name = "outputs"  # The folder for records, reports and exports.
    cache_dir: Name = "${output_dir}/cache"  # The folder for checkpoints and engines.
    engine: Name | None = None  # An existing engine's folder, to run instead of converting and building.


# Sections that have presets in conf/.
GROUPS: tuple[str, ...] = (
    "model",
    "parallel",
    "dtype",
    "limits",
    "backend",
    "hardware",
    "launch",
    "evaluate",
    "serve",
    "track",
    "speculate",
)

# Keys whose values are taken as typed everywhere: never parsed, swept or interpolated.
TEXT_KEYS = frozenset(
    {
        *("prompts.text", "prompts.system", "prompts.column", "prompts.date", "generation.stop", "serve.model_name"),
        *("launch.hosts", "launch.forward", "launch.address"),
        *("launch.account", "launch.partition", "launch.time", "launch.gpu_type", "launch.sbatch"),
    }
)

# Keys that name files and folders to read. A recipe may give their paths relative to itself.
INPUT_KEYS = frozenset(
    {
        *("model.source", "model.tokenizer", "model.adapter", "engine", "speculate.model", "speculate.engine"),
        *("prompts.file", "generation.json_schema", "evaluate.text", "evaluate.baseline", "launch.hostfile"),
    }
)

# Keys whose values are taken as typed on the command line, but are swept at commas under -m, and interpolated in YAML.
PATH_KEYS = INPUT_KEYS | {
    *("model.revision", "output_dir", "cache_dir", "name", "launch.ssh", "track.uri", "track.experiment"),
    *("serve.export_dir", "serve.repository", "serve.tritonserver", "evaluate.expected"),
}

# Each value under this prefix is taken as typed or written, so that a version such as 1.10 is not read as a number.
PRICE_KEY = "hardware.price_per_hour"
TAGS_PREFIX = "tags."

DTYPE_ALIASES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
