"""The programs that can be imported, as their own source defines them.

A flag means what `config.synonyms` says, unless its program says otherwise here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from pipeline.config.synonyms import BUILDER_OPTIONS

# What a flag can mean that is no setting by itself.
READS = "the folder that it reads"
WRITES = "the folder that it writes"
WORLD_SIZE = "the ranks that it builds for"
RANKS = "the ranks that it starts"
ANSWER_LIMIT = "the longest answer"
TOKEN_BUDGET = "the most tokens in a step"
PROMPT_CUT = "the length that prompts are cut to"
QUANTIZES = "whether it quantizes"
ATTENTION_DTYPE = "the attention plugin's dtype"
FLOW = "engines or PyTorch"
MULTI_MODEL = "whether Triton starts the ranks"
DEVICES = "the GPUs that it can see"
CONFIG_FILE = "the file that holds more flags"
GENERATION_CONFIG = "where its default sampling comes from"
SPECULATION = "what guesses tokens"
QUANTIZATION = "how the weights are quantized"
KV_BLOCKS = "the blocks in its KV cache"
KV_BLOCK_SIZE = "the tokens in a block"
LORA_MODULES = "the adapters that it serves"
LORA_DIRS = "the adapters that it loads"
LORA_TASKS = "the adapters that it applies"

OPTIONS = "backend.options."
TEMPLATE_ARGS = "prompts.template_args."
KV_SHARE = f"{OPTIONS}kv_cache_config.free_gpu_memory_fraction"

# TensorRT-LLM's two flows in our settings, and its own words for the first.
ENGINE_FLOW, TORCH_FLOW = {"backend.name": "trtllm"}, {"backend.name": "trtllm_torch"}
ENGINE_FLOW_WORDS = ("tensorrt", "trt")


@dataclass(frozen=True, eq=False)
class Program:
    names: tuple[str, ...]  # how a command for it starts; a script's folder does not count
    stage: Literal["convert", "build", "run"]
    flags: str  # those that mean what they do everywhere
    own: Mapping[str, str] = field(default_factory=dict)  # and those that do not
    operands: tuple[str, ...] = ()  # the flag that each stands for
    defaults: Mapping[str, tuple[str, object]] = field(default_factory=dict)  # only those that checks need
    implies: Mapping[str, object] = field(default_factory=lambda: ENGINE_FLOW)
    objects: Mapping[str, str] = field(default_factory=dict)  # flags that take JSON, each with its long name
    serves: bool = False
    is_a_rank: bool = False  # it opens the engine, so it must be started once for each rank
    common_name: bool = False  # anyone may have a script of that name

    @property
    def known_flags(self) -> set[str]:
        return {*self.flags.split(), *self.objects, *(name for name in self.own if "." not in name)}


_LAYOUT = {"parallel.tp": ("--tp_size", 1), "parallel.pp": ("--pp_size", 1)}
_ONE_BEAM = {"limits.max_beam_width": ("--max_beam_width", 1)}
_LIMITS = "max_batch_size max_input_len max_beam_width"
_MODEL = "model_dir model_version chatglm_version dtype tp_size pp_size weight_only_precision"
_CONVERTS = {"output_dir": WRITES, "world_size": WORLD_SIZE, "use_weight_only": QUANTIZES}
_CONVERTS |= dict.fromkeys(("kv_cache_dtype", "fp8_kv_cache"), "dtype.kv_cache")
_BUILDS = {"output_dir": WRITES, "max_output_len": ANSWER_LIMIT, "max_num_tokens": TOKEN_BUDGET}
_PORTS = "http_port grpc_port metrics_port"
# The engine flow's programs never read the model's generation_config.json.
_RUNS = {**ENGINE_FLOW, "generation_config": False}
_TRITON = {**_RUNS, "serve.name": "triton"}
_LORA = {"lora_dir": LORA_DIRS, "lora_task_uids": LORA_TASKS}
_SERVES = {"model": "model.source", "config": CONFIG_FILE, "generation_config": GENERATION_CONFIG}
_SERVES |= {"kv_cache_dtype": "dtype.kv_cache", "load_format": "model.weights"}
# The keys of generation_config.json that vLLM reads.
VLLM_GENERATION = (
    *("temperature", "top_k", "top_p", "min_p", "max_new_tokens", "skip_special_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
# The arguments of TensorRT-LLM's `LLM` that the Plan decides, and that no flag of trtllm-serve stands for here.
LLM_ARGUMENTS_NOT_PASSED = {"max_num_tokens", "build_config", "context_parallel_size", "quant_config", "model_kwargs"}
LLM_ARGUMENTS_NOT_PASSED |= {"tokenizer_revision", "skip_tokenizer_init", "gather_generation_logits"}

CONVERT = Program(("convert_checkpoint.py",), "convert", _MODEL, _CONVERTS, defaults=_LAYOUT)
QUANTIZE = Program(
    ("quantize.py",),
    "convert",
    "model_dir dtype tp_size pp_size qformat",
    {"output_dir": WRITES, "kv_cache_dtype": "dtype.kv_cache"},
    defaults=_LAYOUT,
    common_name=True,
)
TRTLLM_BUILD = Program(
    ("trtllm-build", "tensorrt_llm.commands.build"),
    "build",
    f"{_LIMITS} {BUILDER_OPTIONS} max_seq_len max_decoder_seq_len tp_size pp_size "
    "gather_context_logits gather_all_token_logits",
    _BUILDS | {"checkpoint_dir": READS, "gpt_attention_plugin": ATTENTION_DTYPE, "lora_dir": LORA_DIRS},
    defaults=_ONE_BEAM
    | {
        "limits.max_batch_size": ("--max_batch_size", 2048),
        "limits.max_input_len": ("--max_input_len", 1024),
        TOKEN_BUDGET: ("--max_num_tokens", 8192),
    },
)
# Each family had its own, until release 0.8. They differ in the defaults of their other limits.
BUILD = Program(
    ("build.py",),
    "build",
    f"{_MODEL} {_LIMITS} use_gemm_plugin enable_context_fmha tokens_per_block",
    _CONVERTS | _BUILDS | {"use_gpt_attention_plugin": ATTENTION_DTYPE},
    defaults=_LAYOUT | _ONE_BEAM | {WORLD_SIZE: ("--world_size", 1)},
    common_name=True,
)
RUN = Program(
    ("run.py",),
    "run",
    "max_output_len input_text input_file tokenizer_dir num_beams temperature top_k top_p length_penalty "
    "repetition_penalty random_seed stop_words max_tokens_in_paged_kv_cache",
    _LORA | {"engine_dir": READS, "max_input_length": PROMPT_CUT, "hf_model_dir": "model.tokenizer"},
    implies=_RUNS,
    is_a_rank=True,
    common_name=True,
)
SUMMARIZE = Program(
    ("summarize.py",),
    "run",
    "tokenizer_dir num_beams max_tokens_in_paged_kv_cache",
    _LORA | {"engine_dir": READS, "hf_model_dir": "model.tokenizer"},
    implies=_RUNS,
    is_a_rank=True,
    common_name=True,
)
LAUNCH_TRITON = Program(
    ("launch_triton_server.py",),
    "run",
    _PORTS,
    {"world_size": RANKS, "multi_model": MULTI_MODEL},
    defaults={RANKS: ("--world_size", 1)},
    implies=_TRITON,
    serves=True,
)
# Its flags are the key:value pairs that it writes into Triton's model repository.
FILL_TEMPLATE = Program(
    ("fill_template.py",),
    "run",
    "tokenizer_dir max_beam_width max_tokens_in_paged_kv_cache",
    {"engine_dir": READS},
    implies=_TRITON,
    serves=True,
)
TRITON = (LAUNCH_TRITON, FILL_TEMPLATE)
TRTLLM_SERVE = Program(
    ("trtllm-serve serve", "trtllm-serve"),
    "run",
    "tokenizer host port max_beam_width max_batch_size max_seq_len tp_size tensor_parallel_size pp_size "
    "pipeline_parallel_size gpus_per_node trust_remote_code revision hf_revision served_model_name "
    "dtype max_input_len",  # the last two only in its config file
    _SERVES
    | {"backend": FLOW, "extra_llm_api_options": CONFIG_FILE}
    | dict.fromkeys(("free_gpu_memory_fraction", "kv_cache_free_gpu_memory_fraction"), KV_SHARE)
    | dict.fromkeys(("ep_size", "moe_expert_parallel_size"), f"{OPTIONS}moe_expert_parallel_size")
    | {name: f"{OPTIONS}{name}" for name in ("enable_chunked_prefill", "enable_attention_dp")},
    operands=("model",),
    defaults=_LAYOUT,
    implies=TORCH_FLOW,
    serves=True,
)
# Its other commands serve no language model by themselves.
TRTLLM_SERVE_OTHERS = ("disaggregated", "disaggregated_mpi_worker", "mm_embedding_serve")
VLLM_IMAGE = "vllm-openai"  # and its variants, such as vllm-openai-cpu
VLLM = Program(
    ("vllm serve", "vllm.entrypoints.openai.api_server", VLLM_IMAGE),
    "run",
    "tokenizer revision trust_remote_code dtype tp tensor_parallel_size pp pipeline_parallel_size dp "
    "data_parallel_size max_model_len max_num_seqs host port served_model_name enable_prefix_caching",
    _SERVES
    | {"lora_modules": LORA_MODULES, "default_chat_template_kwargs": TEMPLATE_ARGS}
    | {"num_gpu_blocks_override": KV_BLOCKS, "block_size": KV_BLOCK_SIZE}
    | dict.fromkeys(("quantization", "q"), QUANTIZATION)
    | dict.fromkeys(("speculative_config.method", "spec_method"), SPECULATION)
    | dict.fromkeys(("speculative_config.model", "spec_model", "speculative_model"), "speculate.model")
    | dict.fromkeys(
        ("speculative_config.num_speculative_tokens", "spec_tokens", "num_speculative_tokens"), "speculate.max_guesses"
    )
    | {f"override_generation_config.{name}": f"generation.{name}" for name in VLLM_GENERATION},
    objects={
        name: name for name in ("speculative_config", "override_generation_config", "default_chat_template_kwargs")
    }
    | {"sc": "speculative_config"},
    operands=("model",),
    defaults={"parallel.tp": ("--tensor-parallel-size", 1), "parallel.pp": ("--pipeline-parallel-size", 1)},
    implies={},
    serves=True,
)
OPTIMUM_EXAMPLE = Program(
    ("llama.py", "gemma.py", "text-generation.py"),
    "build",
    "dtype tensor_parallelism pipeline_parallelism gpus_per_node max_batch_size max_prompt_length max_beam_width",
    {"model": "model.source", "output": WRITES, "world_size": WORLD_SIZE, "max_new_tokens": ANSWER_LIMIT},
    operands=("model", "output"),
    defaults={
        "parallel.tp": ("--tensor-parallelism", 1),
        "parallel.pp": ("--pipeline-parallelism", 1),
        "limits.max_input_len": ("--max-prompt-length", 128),
        "limits.max_beam_width": ("--max-beam-width", 1),
        WORLD_SIZE: ("--world-size", 1),
    },
    is_a_rank=True,
)
OPTIMUM_CLI = Program(
    ("optimum-cli export trtllm",),
    "build",
    "dtype tp pp max_batch_size max_input_length max_output_length max_beams_width",
    {"model": "model.source", "destination": WRITES},
    operands=("model",),
    defaults={
        "parallel.tp": ("--tp", 1),
        "parallel.pp": ("--pp", 1),
        "limits.max_beam_width": ("--max-beams-width", 1),
    },
)

PROGRAMS = (
    *(CONVERT, QUANTIZE, TRTLLM_BUILD, BUILD, RUN, SUMMARIZE),
    *(LAUNCH_TRITON, FILL_TEMPLATE, TRTLLM_SERVE, VLLM, OPTIMUM_EXAMPLE, OPTIMUM_CLI),
)
