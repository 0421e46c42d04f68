"""Lists the programs that can be imported, with their flags and defaults as their own source code defines them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from pipeline.config.synonyms import BUILDER_OPTIONS

# The keys, in ScriptStep.given, of flags that map to no single setting. They are phrases, since messages quote them.
INPUT_DIR = "The input folder"
OUTPUT_DIR = "The output folder"
WORLD_SIZE = "The world size"  # the ranks that an engine is built for
STARTED_RANKS = "The number of started ranks"
VISIBLE_GPUS = "The number of visible GPUs"
MAX_OUTPUT_LEN = "The output limit"
MAX_NUM_TOKENS = "The token budget"
TRUNCATION_LENGTH = "The truncation length"  # the length that prompts are cut to
USE_WEIGHT_ONLY = "The weight-only switch"
ATTENTION_DTYPE = "The attention plugin's dtype"
TRTLLM_FLOW = "The TensorRT-LLM backend"
MULTI_MODEL = "The multi-model switch"  # the switch that makes Triton start the ranks itself
CONFIG_FILE = "The config file"
GENERATION_CONFIG = "The generation config"
SPECULATION_METHOD = "The speculation method"
ENFORCE_EAGER = "The eager switch"
SERVED_NAMES = "The list of served names"
NUM_NODES = "The number of nodes"
LOCAL_REPLICAS = "The number of replicas on a node"
LORA_MODULES = "The list of served adapters"
LORA_DIRS = "The list of loaded adapters"
LORA_TASKS = "The list of applied adapters"

OPTIONS_PREFIX = "backend.options."
TEMPLATE_ARGS_PREFIX = "prompts.template_args."
KV_MEMORY_FRACTION = f"{OPTIONS_PREFIX}kv_cache_config.free_gpu_memory_fraction"

# TensorRT-LLM either builds an engine, or runs the published model on PyTorch.
ENGINE_FLOW = {"backend.name": "trtllm"}
TORCH_FLOW = {"backend.name": "trtllm_torch"}
_ON_VLLM = {"backend.name": "vllm"}
ENGINE_FLOW_NAMES = ("tensorrt", "trt")  # the values of trtllm-serve --backend that mean a built engine

# The subcommands of trtllm-serve that serve no language model by themselves.
TRTLLM_SERVE_OTHER_COMMANDS = ("disaggregated", "disaggregated_mpi_worker", "mm_embedding_serve")
# The arguments of TensorRT-LLM's `LLM` that the Plan decides, so a config file cannot pass them as backend.options.
PLANNED_LLM_ARGUMENTS = {
    "max_num_tokens",
    "build_config",
    "context_parallel_size",
    "quant_config",
    "model_kwargs",
    "tokenizer_revision",
    "skip_tokenizer_init",
    "gather_generation_logits",
}

VLLM_IMAGE = "vllm-openai"  # the image's name, and the start of its variants' names, such as vllm-openai-cpu
# The keys of generation_config.json that vLLM reads.
VLLM_GENERATION_KEYS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "max_new_tokens",
    "skip_special_tokens",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


@dataclass(frozen=True, eq=False)
class Program:
    """A program that can be imported, and what its flags mean."""

    names: tuple[str, ...]  # the words that start its command, without a script's folder
    stage: Literal["convert", "build", "run"]
    standard_flags: str  # the flags that config.synonyms maps to settings, separated by spaces
    special_flags: Mapping[str, str] = field(default_factory=dict)  # the other flags, each with its key
    json_flags: tuple[str, ...] = ()  # the flags that take a JSON object
    operands: tuple[str, ...] = ()  # the flag that each positional argument stands for
    # A flag's spelling and its default value, by key. Only the defaults that mismatches.py needs are listed.
    defaults: Mapping[str, tuple[str, object]] = field(default_factory=dict)
    # The settings that follow from using this program, whatever its flags.
    implied_settings: Mapping[str, object] = field(default_factory=lambda: ENGINE_FLOW)
    is_server: bool = False
    runs_as_rank: bool = False  # True if the program loads the engine, and so must be started once for each rank
    has_generic_name: bool = False  # True if an unrelated script may have the same name

    @property
    def usual_name(self) -> str:
        """Returns the first name, without a subcommand that may be omitted."""
        first = self.names[0]
        without_subcommand = first.split()[0]
        return without_subcommand if without_subcommand in self.names else first

    @property
    def known_flags(self) -> set[str]:
        """Returns the names of the flags that can be imported, without the entries of JSON flags."""
        special = [name for name in self.special_flags if "." not in name]
        return {*self.standard_flags.split(), *self.json_flags, *special}


_MODEL_FLAGS = "model_dir model_version chatglm_version dtype tp_size pp_size weight_only_precision"
_LIMIT_FLAGS = "max_batch_size max_input_len max_beam_width"
_CONVERT_FLAGS = {
    "output_dir": OUTPUT_DIR,
    "world_size": WORLD_SIZE,
    "use_weight_only": USE_WEIGHT_ONLY,
    "kv_cache_dtype": "dtype.kv_cache",
    "fp8_kv_cache": "dtype.kv_cache",
}
_BUILD_FLAGS = {"output_dir": OUTPUT_DIR, "max_output_len": MAX_OUTPUT_LEN, "max_num_tokens": MAX_NUM_TOKENS}
_RUN_FLAGS = {
    "engine_dir": INPUT_DIR,
    "hf_model_dir": "model.tokenizer",
    "lora_dir": LORA_DIRS,
    "lora_task_uids": LORA_TASKS,
}
_SERVER_FLAGS = {
    "model": "model.source",
    "config": CONFIG_FILE,
    "generation_config": GENERATION_CONFIG,
    "kv_cache_dtype": "dtype.kv_cache",
    "load_format": "model.weights",
}

_LAYOUT_DEFAULTS = {"parallel.tp": ("--tp_size", 1), "parallel.pp": ("--pp_size", 1)}
_BEAM_DEFAULTS = {"limits.max_beam_width": ("--max_beam_width", 1)}

# The engine flow's programs never read the model's generation_config.json.
_RUN_SETTINGS = {**ENGINE_FLOW, "generation_config": False}
_TRITON_SETTINGS = {**_RUN_SETTINGS, "serve.name": "triton"}

CONVERT = Program(
    names=("convert_checkpoint.py",),
    stage="convert",
    standard_flags=_MODEL_FLAGS,
    special_flags=_CONVERT_FLAGS,
    defaults=_LAYOUT_DEFAULTS,
)
QUANTIZE = Program(
    names=("quantize.py",),
    stage="convert",
    standard_flags="model_dir dtype tp_size pp_size qformat",
    special_flags={"output_dir": OUTPUT_DIR, "kv_cache_dtype": "dtype.kv_cache"},
    defaults=_LAYOUT_DEFAULTS,
    has_generic_name=True,
)
TRTLLM_BUILD = Program(
    names=("trtllm-build", "tensorrt_llm.commands.build"),
    stage="build",
    standard_flags=(
        f"{_LIMIT_FLAGS} {BUILDER_OPTIONS} max_seq_len max_decoder_seq_len tp_size pp_size "
        "gather_context_logits gather_all_token_logits"
    ),
    special_flags={
        **_BUILD_FLAGS,
        "checkpoint_dir": INPUT_DIR,
        "gpt_attention_plugin": ATTENTION_DTYPE,
        "lora_dir": LORA_DIRS,
    },
    defaults={
        **_BEAM_DEFAULTS,
        "limits.max_batch_size": ("--max_batch_size", 2048),
        "limits.max_input_len": ("--max_input_len", 1024),
        MAX_NUM_TOKENS: ("--max_num_tokens", 8192),
    },
)
# Until TensorRT-LLM 0.8, each model family had a build.py. They differ in the defaults of the other limits.
BUILD = Program(
    names=("build.py",),
    stage="build",
    standard_flags=f"{_MODEL_FLAGS} {_LIMIT_FLAGS} use_gemm_plugin enable_context_fmha tokens_per_block",
    special_flags={**_CONVERT_FLAGS, **_BUILD_FLAGS, "use_gpt_attention_plugin": ATTENTION_DTYPE},
    defaults={**_LAYOUT_DEFAULTS, **_BEAM_DEFAULTS, WORLD_SIZE: ("--world_size", 1)},
    has_generic_name=True,
)
RUN = Program(
    names=("run.py",),
    stage="run",
    standard_flags=(
        "max_output_len input_text input_file tokenizer_dir num_beams temperature top_k top_p length_penalty "
        "repetition_penalty random_seed stop_words max_tokens_in_paged_kv_cache"
    ),
    special_flags={**_RUN_FLAGS, "max_input_length": TRUNCATION_LENGTH},
    implied_settings=_RUN_SETTINGS,
    runs_as_rank=True,
    has_generic_name=True,
)
SUMMARIZE = Program(
    names=("summarize.py",),
    stage="run",
    standard_flags="tokenizer_dir num_beams max_tokens_in_paged_kv_cache",
    special_flags=_RUN_FLAGS,
    implied_settings=_RUN_SETTINGS,
    runs_as_rank=True,
    has_generic_name=True,
)
LAUNCH_TRITON = Program(
    names=("launch_triton_server.py",),
    stage="run",
    standard_flags="http_port grpc_port metrics_port",
    special_flags={"world_size": STARTED_RANKS, "multi_model": MULTI_MODEL},
    defaults={STARTED_RANKS: ("--world_size", 1)},
    implied_settings=_TRITON_SETTINGS,
    is_server=True,
)
# This script's flags are the key:value pairs that it writes into Triton's model repository.
FILL_TEMPLATE = Program(
    names=("fill_template.py",),
    stage="run",
    standard_flags="tokenizer_dir max_beam_width max_tokens_in_paged_kv_cache",
    special_flags={"engine_dir": INPUT_DIR},
    implied_settings=_TRITON_SETTINGS,
    is_server=True,
)
TRTLLM_SERVE = Program(
    names=("trtllm-serve serve", "trtllm-serve"),
    stage="run",
    standard_flags=(
        "tokenizer host port max_beam_width max_batch_size max_seq_len tp_size tensor_parallel_size pp_size "
        "pipeline_parallel_size gpus_per_node trust_remote_code revision hf_revision served_model_name "
        "dtype max_input_len"  # these two exist only in its config file
    ),
    special_flags={
        **_SERVER_FLAGS,
        "backend": TRTLLM_FLOW,
        "extra_llm_api_options": CONFIG_FILE,
        "free_gpu_memory_fraction": KV_MEMORY_FRACTION,
        "kv_cache_free_gpu_memory_fraction": KV_MEMORY_FRACTION,
        "ep_size": f"{OPTIONS_PREFIX}moe_expert_parallel_size",
        "moe_expert_parallel_size": f"{OPTIONS_PREFIX}moe_expert_parallel_size",
        "enable_chunked_prefill": f"{OPTIONS_PREFIX}enable_chunked_prefill",
        "enable_attention_dp": f"{OPTIONS_PREFIX}enable_attention_dp",
    },
    operands=("model",),
    defaults=_LAYOUT_DEFAULTS,
    implied_settings=TORCH_FLOW,
    is_server=True,
)
VLLM = Program(
    names=("vllm serve", "vllm.entrypoints.openai.api_server", VLLM_IMAGE),
    stage="run",
    standard_flags=(
        "tokenizer revision trust_remote_code dtype tp tensor_parallel_size pp pipeline_parallel_size dp "
        "data_parallel_size max_model_len max_num_seqs host port enable_prefix_caching"
    ),
    special_flags={
        **_SERVER_FLAGS,
        "lora_modules": LORA_MODULES,
        "default_chat_template_kwargs": TEMPLATE_ARGS_PREFIX,
        "served_model_name": SERVED_NAMES,
        "enable_expert_parallel": "parallel.ep",
        "enforce_eager": ENFORCE_EAGER,
        "nnodes": NUM_NODES,
        "data_parallel_size_local": LOCAL_REPLICAS,
        "speculative_config.method": SPECULATION_METHOD,
        "spec_method": SPECULATION_METHOD,
        "speculative_config.model": "speculate.model",
        "spec_model": "speculate.model",
        "speculative_model": "speculate.model",
        "speculative_config.num_speculative_tokens": "speculate.max_guesses",
        "spec_tokens": "speculate.max_guesses",
        "num_speculative_tokens": "speculate.max_guesses",
        **{f"override_generation_config.{name}": f"generation.{name}" for name in VLLM_GENERATION_KEYS},
    },
    json_flags=("speculative_config", "override_generation_config", "default_chat_template_kwargs"),
    operands=("model",),
    defaults={"parallel.tp": ("--tensor-parallel-size", 1), "parallel.pp": ("--pipeline-parallel-size", 1)},
    implied_settings=_ON_VLLM,
    is_server=True,
)
OPTIMUM_EXAMPLE = Program(
    names=("llama.py", "gemma.py", "text-generation.py"),
    stage="build",
    standard_flags=(
        "dtype tensor_parallelism pipeline_parallelism gpus_per_node max_batch_size max_prompt_length max_beam_width"
    ),
    special_flags={
        "model": "model.source",
        "output": OUTPUT_DIR,
        "world_size": WORLD_SIZE,
        "max_new_tokens": MAX_OUTPUT_LEN,
    },
    operands=("model", "output"),
    defaults={
        "parallel.tp": ("--tensor-parallelism", 1),
        "parallel.pp": ("--pipeline-parallelism", 1),
        "limits.max_input_len": ("--max-prompt-length", 128),
        "limits.max_beam_width": ("--max-beam-width", 1),
        WORLD_SIZE: ("--world-size", 1),
    },
    runs_as_rank=True,
)
OPTIMUM_CLI = Program(
    names=("optimum-cli export trtllm",),
    stage="build",
    standard_flags="dtype tp pp max_batch_size max_input_length max_output_length max_beams_width",
    special_flags={"model": "model.source", "destination": OUTPUT_DIR},
    operands=("model",),
    defaults={
        "parallel.tp": ("--tp", 1),
        "parallel.pp": ("--pp", 1),
        "limits.max_beam_width": ("--max-beams-width", 1),
    },
)

TRITON_PROGRAMS = (LAUNCH_TRITON, FILL_TEMPLATE)
PROGRAMS = (
    CONVERT,
    QUANTIZE,
    TRTLLM_BUILD,
    BUILD,
    RUN,
    SUMMARIZE,
    LAUNCH_TRITON,
    FILL_TEMPLATE,
    TRTLLM_SERVE,
    VLLM,
    OPTIMUM_EXAMPLE,
    OPTIMUM_CLI,
)
