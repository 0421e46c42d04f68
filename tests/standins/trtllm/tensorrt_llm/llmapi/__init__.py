"""`LLM` on the PyTorch backend, and `trtllm-serve` up to the point where it would listen.

It holds the layout to upstream's rules, and spawns workers as upstream does, but computes in one process.
"later" is a development revision near 1.2.
"""

import argparse
import json
import os
import runpy
import signal
import sys
import threading
from dataclasses import dataclass, fields
from os.path import commonprefix
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import yaml
from packaging.version import Version
from safetensors.torch import load_file

from tensorrt_llm import __version__, checkpoint, mpi_comm, rules
from tensorrt_llm.decoding import Request, Sampling
from tensorrt_llm.llmapi.llm_args import DecodingConfig, update_llm_args_with_extra_dict
from tensorrt_llm.model import Model

_ARGUMENTS = {
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "dtype": "auto",
    "revision": None,
    "max_batch_size": 2048,
    "max_num_tokens": 8192,
    "max_input_len": 1024,
    "max_seq_len": None,
    "max_beam_width": 1,
    "kv_cache_config": {},
    "enable_chunked_prefill": False,
    "gather_generation_logits": False,
    "tokenizer": None,
    "skip_tokenizer_init": False,
    "trust_remote_code": False,
    "sampler_type": "auto",
    "load_format": "auto",
    "speculative_config": None,
    "moe_expert_parallel_size": None,
    "moe_tensor_parallel_size": None,
}
_CACHE = {"free_gpu_memory_fraction": 0.9, "max_tokens": None, "enable_block_reuse": True, "dtype": "auto"}
_CACHE |= {"enable_partial_reuse": True}
_BLOCK = 32  # tokens
_REASONS = {None: None, "END_ID": "stop", "STOP_WORDS": "stop", "LENGTH": "length"}
_RENAMED = {
    "model.layers": "transformer.layers",
    "model.embed_tokens": "transformer.vocab_embedding",
    "model.norm": "transformer.ln_f",
    "post_attention_layernorm": "post_layernorm",
    "self_attn": "attention",
    "o_proj": "dense",
    "_norm": "_layernorm",
    "gate_proj": "fc",
    "up_proj": "gate",
    "down_proj": "proj",
}


class RequestError(RuntimeError):
    """One request's error, after which the executor goes on: executor/executor.py, later."""


@dataclass(kw_only=True)
class SamplingParams:
    max_tokens: int = 32
    end_id: int | None = None
    pad_id: int | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    detokenize: bool = True
    use_beam_search: bool = False
    best_of: int = 1
    n: int = 1
    top_k: int | None = None
    top_p: float | None = None
    temperature: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    min_p: float | None = None
    embedding_bias: torch.Tensor | list[float] | None = None
    length_penalty: float | None = None
    early_stopping: int | None = None
    return_context_logits: bool = False
    return_generation_logits: bool = False


def _folder(model, revision):
    """download_hf_model in llmapi/utils.py, later: a hub id is downloaded whole."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, revision=revision, ignore_patterns=["original/**/*"]))


def _check_quantization(folder, args):
    published = json.loads((folder / "config.json").read_text())
    if (file := folder / "hf_quant_config.json").exists():
        quantization = json.loads(file.read_text())["quantization"]
    elif published.get("quantization_config", {}).get("weight_block_size") == [128, 128]:
        quantization = {"quant_algo": "FP8_BLOCK_SCALES"}
    else:
        return
    tp = args.tensor_parallel_size
    expert_tp = args.moe_tensor_parallel_size or tp // (args.moe_expert_parallel_size or 1)
    if expert_tp * (args.moe_expert_parallel_size or tp // expert_tp) != tp:
        raise ValueError("tp_size must equal to moe_tp_size * moe_ep_size")
    rules.check_scheme(quantization["quant_algo"], Version(__version__).release)
    rules.check_blocks(quantization, published, tp, expert_tp)


def _check_speculation(args):
    """validate_feature_combination in _torch/pyexecutor/_util.py, later."""
    if (speculation := args.speculative_config) is None:
        return
    if not isinstance(speculation, DecodingConfig):
        raise ValueError("speculative_config must be a DecodingBaseConfig")
    if args.sampler_type == "TRTLLMSampler" and speculation.decoding_type in ("MTP", "Eagle"):
        raise ValueError(f"trtllm_sampler and {speculation.decoding_type} enabled together is not supported yet.")


def _load(folder, load_format):
    """_load_and_validate_config in _torch/pyexecutor/model_loader.py, later: it is told no dtype, and trusts code."""
    published = json.loads((folder / "config.json").read_text())
    if "AutoConfig" in published.get("auto_map", {}):
        runpy.run_path(folder / f"{published['auto_map']['AutoConfig'].partition('.')[0]}.py")
    dtype = published.get("dtype") or published["torch_dtype"]
    if published["model_type"] not in ("llama", "mistral", "qwen2", "qwen3"):
        raise ValueError(f"Unknown architecture for AutoModelForCausalLM: {published['architectures'][0]}")
    if not (folder / "hf_quant_config.json").exists() and "quantization_config" in published:
        raise NotImplementedError(f"Unsupported quantization_config: {published['quantization_config']}.")
    if load_format == "dummy":
        import transformers

        settings = transformers.AutoConfig.from_pretrained(folder)
        state, published = (
            transformers.AutoModelForCausalLM.from_config(settings).state_dict(),
            settings.to_dict() | published,
        )
    else:
        state = load_file(folder / "model.safetensors")
    tensors = {}
    for name, tensor in state.items():
        if tensor.dtype == torch.float8_e4m3fn:
            tensor = tensor.float() * state[f"{name}_scale"]
        for old, new in _RENAMED.items():
            name = name.replace(old, new)
        tensors[name] = tensor.to(getattr(torch, dtype)).float().numpy()
    for name in [name for name in tensors if "q_proj" in name and not name.endswith("_scale")]:
        tensors[name.replace("q_proj", "qkv")] = np.concatenate([tensors[name.replace("q_", f"{x}_")] for x in "qkv"])
    tensors.setdefault("lm_head.weight", tensors["transformer.vocab_embedding.weight"])

    same = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "intermediate_size")
    config = {name: published[name] for name in (*same, "vocab_size", "hidden_act", "max_position_embeddings")} | {
        "architecture": published["architectures"][0],
        "dtype": "float32",
        "head_size": published.get("head_dim") or published["hidden_size"] // published["num_attention_heads"],
        "norm_epsilon": published["rms_norm_eps"],
        "position_embedding_type": "rope_gpt_neox",
        "rotary_base": published.get("rope_parameters", published)["rope_theta"],
    }
    if published["model_type"].startswith("qwen"):
        config |= {"qwen_type": published["model_type"], "seq_length": 8192}
    window = published["model_type"] == "mistral" and published["sliding_window"]
    return config, tensors, [window] if window else None


def _spawn(workers):
    """MpiPoolSession in hlapi/mpi_session.py, 0.14. Each worker imports the caller's main module again."""
    from mpi4py.futures import MPIPoolExecutor

    with MPIPoolExecutor(max_workers=workers, path=sys.path) as pool:
        visible = pool.submit(os.getenv, "CUDA_VISIBLE_DEVICES").result(timeout=60)
    assert visible == os.getenv("CUDA_VISIBLE_DEVICES"), "the workers see other GPUs"


def _takes_seed_and_penalty(args):
    """instantiate_sampler in _torch/pyexecutor/_util.py, later; PRs 16485 and 17172; features/sampling, 1.3.0rc26."""
    if Version(__version__) < Version("1.3.0rc26"):
        return args.sampler_type == "TRTLLMSampler" or (args.sampler_type == "auto" and args.max_beam_width > 1)
    if args.sampler_type == "TRTLLMSampler":
        raise ValueError("TRTLLMSampler has been removed")
    return True


class LLM:
    def __init__(self, model, **kwargs):
        for name in kwargs.keys() - _ARGUMENTS.keys() | kwargs.get("kv_cache_config", {}).keys() - _CACHE.keys():
            raise ValueError(f"LLM got invalid argument: {name}")
        self.args = args = SimpleNamespace(**_ARGUMENTS | kwargs)
        assert mpi_comm().size == 1, "each of these processes would start workers of its own"
        rules.check_no_telemetry(Version(__version__).release)
        _check_speculation(args)
        _check_quantization(folder := _folder(model, args.revision), args)
        config, tensors, windows = _load(folder, args.load_format)
        tp, pp = args.tensor_parallel_size, args.pipeline_parallel_size
        checkpoint.complete(config | {"mapping": {"world_size": tp * pp, "tp_size": tp, "pp_size": pp}})
        rules.check_gpu()
        rules.check_capped(cap := args.kv_cache_config.get("max_tokens"))
        self._longest = rules.longest_sequence(args.max_seq_len or 2**31, args.max_beam_width, windows, cap)
        self._shared_rng = None if _takes_seed_and_penalty(args) else np.random.default_rng(42)
        if tp * pp > 1:
            _spawn(tp * pp)
        self._model = Model(checkpoint.complete(config), tensors, windows)
        self._cache, self._seen = _CACHE | args.kv_cache_config, {}

    def _reused(self, inputs, salt):
        """The start of a prompt that is found in the cache is not computed, and has no logits."""
        earlier = self._seen.setdefault(salt, [])
        longest = max((len(commonprefix([each, inputs[:-1]])) for each in earlier), default=0)  # noqa: RUF071
        earlier.append(inputs)
        if not self._cache["enable_partial_reuse"]:
            longest -= longest % _BLOCK
        reused = longest if self._cache["enable_block_reuse"] else 0
        print(f"stand-in: reused {reused} tokens", flush=True, file=sys.stderr)
        return reused

    def generate_async(self, inputs, sampling_params, streaming=False, cache_salt=None):
        args, params = self.args, sampling_params
        if params.end_id is None and args.skip_tokenizer_init:
            raise ValueError("tokenizer is required to reset end_id if it is None")
        if len(inputs) > min(args.max_input_len, args.max_num_tokens):
            raise ValueError(f"The prompt length ({len(inputs)}) should not exceed max_num_tokens or max_input_len")
        if (width := params.best_of if params.use_beam_search else 1) != args.max_beam_width:
            raise ValueError(f"Request beam width {width} is not equal to max_beam_width {args.max_beam_width}")
        assert args.gather_generation_logits or not params.return_generation_logits
        given = {f.name: getattr(params, f.name, None) for f in fields(Sampling)}
        given["beam_width"] = width
        if self._shared_rng:
            given |= {"seed": self._shared_rng, "repetition_penalty": None}
            given |= dict.fromkeys(("presence_penalty", "frequency_penalty", "min_p"))
        sampling = Sampling(**{name: value for name, value in given.items() if value is not None})
        most = min(params.max_tokens, self._longest - len(inputs))
        words = [[token] for token in params.stop_token_ids or ()]
        request = Request(self._model, inputs, most, params.end_id, words, sampling, params.embedding_bias)
        return RequestOutput(request, params, self._reused(inputs, cache_salt))

    def shutdown(self):
        self._model = None


class RequestOutput:
    _computing = threading.Lock()

    def __init__(self, request, params, reused):
        self._request, self._params, self._reused = request, params, reused
        self.finished, self._aborted, self.context_logits = False, False, None
        self.outputs = [SimpleNamespace(token_ids=[], finish_reason=None) for _ in range(params.n)]

    def __iter__(self):
        request, params, output = self._request, self._params, self.outputs[0]
        if request.max_tokens < 1:  # the executor finds this only once the request has reached it
            raise RequestError(f"Prompt length ({len(request.prompt)}) exceeds maximum input length\n1 0x7f0 validate")
        steps = iter(request)
        while not self.finished:
            with self._computing:
                beams = next(steps)
            reason = "cancelled" if self._aborted else _REASONS[request.reason]
            for each, beam in zip(self.outputs, beams, strict=False):
                dropped = beam[-1:] in request.stop_words and not params.include_stop_str_in_output
                each.token_ids, each.finish_reason = beam[: len(beam) - dropped], reason
            self.finished = reason is not None
            if params.return_context_logits:
                self.context_logits = torch.from_numpy(request.context_logits[self._reused :])
            if params.return_generation_logits:
                output.generation_logits = torch.from_numpy(np.array(request.generation_logits))
            yield self

    def result(self):
        return list(self)[-1]

    def abort(self):
        self._aborted = True


def serve():
    """Loads the model, and prints what it would serve. STANDIN_TRTLLM_BUSY_PORT is one that it cannot have."""
    parser = argparse.ArgumentParser("trtllm-serve")
    parser.add_argument("model")
    parser.add_argument("--host", default="localhost")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--backend", choices=("pytorch", "tensorrt"), default="pytorch")
    parser.add_argument("--tokenizer")
    parser.add_argument("--extra_llm_api_options", type=Path)
    if Version(__version__).release >= (1, 3):
        parser.add_argument("--served_model_name")
    args = parser.parse_args()
    name = getattr(args, "served_model_name", None) or Path(args.model).name
    if busy := os.getenv("STANDIN_TRTLLM_BUSY_PORT"):
        if args.port == int(busy):
            sys.exit(f"Failed to bind socket to port {busy}")
        signal.pause()
    options = yaml.safe_load(args.extra_llm_api_options.read_text())
    llm = LLM(args.model, **update_llm_args_with_extra_dict({"tokenizer": args.tokenizer}, options))
    served = {"host": args.host, "port": args.port, "name": name, "gpus": os.getenv("CUDA_VISIBLE_DEVICES")}
    print(json.dumps(served | vars(llm.args), default=vars))
