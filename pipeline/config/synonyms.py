"""Other tools' names for pipeline's settings and presets. Refusals suggest ours, and `pipeline import` translates."""

# Flags of trtllm-build that backend.options passes on under the same name.
BUILDER_OPTIONS = (
    "gemm_plugin nccl_plugin context_fmha use_paged_context_fmha use_fused_mlp multiple_profiles reduce_fusion "
    "tokens_per_block opt_num_tokens workers fast_build strip_plan weight_sparsity profiling_verbosity"
)

# The flags of `vllm serve` that serve.options takes. They concern only clients, or a plan cannot account for them.
VLLM_SERVER_OPTIONS = """
    generation-config served-model-name enable-auto-tool-choice tool-call-parser reasoning-parser logprobs-mode
    ssl-keyfile ssl-certfile ssl-ca-certs middleware enable-lora lora-modules speculative-config hf-overrides
    hf-config-path code-revision tokenizer-revision skip-tokenizer-init tokens-only quantization quantization-config
    load-format kv-cache-dtype kv-cache-memory-bytes num-gpu-blocks-override distributed-executor-backend
""".split()  # noqa: SIM905

# A name that is already the last part of a key, such as max_batch_size, needs no entry.
_SYNONYMS_BY_KEY = {
    "model.source": "model_dir model_path model_name model_name_or_path hf_model_dir",
    "model.revision": "hf_revision",
    "model.tokenizer": "tokenizer_dir",
    "model.adapter": "lora lora_dir",
    "model.variant": "model_version chatglm_version",
    "dtype": "precision quantization quant weight_only_precision qformat",
    "parallel.tp": "tp_size tensor_parallel_size tensor_parallelism",
    "parallel.pp": "pp_size pipeline_parallel_size pipeline_parallelism",
    "parallel.dp": "dp_size data_parallel_size replicas num_replicas",
    "parallel.ep": "ep_size moe_ep_size expert_parallel_size enable_expert_parallel",
    "limits.max_batch_size": "max_num_seqs",
    "limits.max_input_len": "max_input_length max_prompt_length",
    "limits.max_seq_len": "max_model_len max_decoder_seq_len max_output_length",
    "limits.max_beam_width": "max_beams_width",
    "limits.kv_cache_tokens": "max_tokens_in_paged_kv_cache",
    "backend.prompt_logits": "gather_context_logits gather_all_token_logits",
    "backend.options.gemm_plugin": "use_gemm_plugin",
    "backend.options.context_fmha": "enable_context_fmha",
    "hardware": "device gpu",
    "hardware.count": "gpus_per_node",
    "serve.port": "http_port",
    "serve.model_name": "served_model_name",
    "prompts.text": "prompt input_text",
    "prompts.file": "input_file",
    "generation.max_new_tokens": "max_tokens max_output_len",
    "generation.num_beams": "beam_width beams",
    "generation.temperature": "do_sample",
    "generation.seed": "random_seed",
    "generation.stop": "stop_words",
    "prefix_reuse": "enable_prefix_caching",
    "speculate.model": "spec_model speculative_model",
    "speculate.max_guesses": "spec_tokens num_speculative_tokens",
    "engine": "engine_dir",
    "recipe": "config config_name",
}
KEY_BY_SYNONYM = {name: key for key, names in _SYNONYMS_BY_KEY.items() for name in names.split()}
KEY_BY_SYNONYM |= {name: f"backend.options.{name}" for name in BUILDER_OPTIONS.split()}

# Options of other tools that have no setting here, by the advice on what to do instead.
_OPTIONS_BY_ADVICE = {
    "The number of ranks is always parallel.tp × parallel.pp; set those.": "world_size n np ntasks",
    "Each rank takes one GPU; set parallel.tp and parallel.pp.": "gpus num_gpus",
    "Checkpoints are made and found in the cache; give the published model as model.source.": "checkpoint_dir",
    "It is worked out from limits.max_seq_len. With TensorRT-LLM, backend.options.max_num_tokens raises it.": (
        "max_num_tokens max_num_batched_tokens"
    ),
    "The ranks are started for you, with what their launcher needs.": "allow_run_as_root oversubscribe",
    "backend=trtllm always builds with the attention plugin, a paged KV cache and packed input.": (
        "gpt_attention_plugin use_gpt_attention_plugin paged_kv_cache kv_cache_type remove_input_padding"
    ),
    "Requests are batched without being asked.": "use_inflight_batching",
    "To build several ranks at once with backend=trtllm, set backend.options.workers.": "parallel_build",
    "Set dtype=int8 or dtype=int4.": "use_weight_only",
    "Set dtype=fp8.": "fp8 use_fp8 enable_fp8 use_fp8_rowwise",
    "Set dtype.kv_cache=fp8.": "fp8_kv_cache",
    "dtype.kv_cache takes auto or fp8; no other KV cache is made here.": "kv_cache_dtype int8_kv_cache",
    "The KV cache is sized from the limits. To cap a paged one, set limits.kv_cache_tokens.": (
        "gpu_memory_utilization device_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override"
    ),
    "Set prefix_reuse=false.": "no_enable_prefix_caching",
    "Set speculate=ngram, speculate=self or speculate=draft.": "speculative_config spec_method",
    "Set model.adapter, which is merged into the weights.": "lora_modules",
    "model.adapter is merged into the weights, and needs no other setting.": (
        "enable_lora max_loras max_lora_rank lora_plugin"
    ),
    "For weights that are not loaded, set model.weights=random.": "load_format",
    "Set each variable as prompts.template_args.NAME.": "default_chat_template_kwargs",
    "Set each under generation, as in generation.temperature=0.6.": "override_generation_config",
    "Tool calls and reasoning are parsed as the chat template writes them, without being asked.": (
        "enable_auto_tool_choice tool_call_parser tool_parser reasoning_parser"
    ),
    "The model's own template is used. For another, give a tokenizer folder that has it as model.tokenizer.": (
        "chat_template"
    ),
    "With backend=tensorrt, set backend.cuda_graphs=false.": "enforce_eager",
    "Set launch=hosts or launch=slurm, which starts the ranks on every host.": (
        "headless nnodes node_rank master_addr master_port"
    ),
    "SmoothQuant is not done here. Set dtype=int8 or dtype=fp8.": "smoothquant use_smooth_quant",
    "Triton's model repository is written for you.": "model_repo model_repository",
    "Log in with `hf auth login`, or set HF_TOKEN.": "hf_token hub_token",
    "The metric that a search optimises is select.objective.": "optimized_metric",
    "The server takes its key from PIPELINE_API_KEY.": "api_key",
}
ADVICE_BY_OPTION = {name: advice for advice, names in _OPTIONS_BY_ADVICE.items() for name in names.split()}

# Other names for each group's presets. Spelling alone would take `trt` for trtllm, and `tensorrt_llm` for tensorrt.
PRESET_BY_SYNONYM = {
    "backend": {
        "trt": "tensorrt",
        "ort": "onnxruntime",
        "pytorch": "torch",
        "tensorrt_llm": "trtllm",
        "tensorrtllm": "trtllm",
    },
    "dtype": {"half": "float16"},
    "hardware": {"gpu": "auto", "cuda": "auto"},
}
