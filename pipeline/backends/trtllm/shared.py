"""What TensorRT-LLM's two backends share."""

from collections.abc import Iterator, Mapping

from pipeline.backends import Backend
from pipeline.backends.trtllm.memory import POOL_SHARE, forecast, request_tokens
from pipeline.config import Config
from pipeline.errors import Problem
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import Device
from pipeline.spec.model import ModelSpec
from pipeline.spec.plan import Findings
from pipeline.spec.work import Generation
from pipeline.system.mpi import installed_mpi
from pipeline.text import count, size

_MOST_TOP_K = _MOST_BEAMS = 1024
_ONE_STAGE = ("baichuan", "chatglm")  # upstream's models of these neither send nor receive between stages
# The names under which TensorRT-LLM's tools take what the Plan owns, by the setting that owns it.
_OWNED = {
    "parallel.tp": "tp_size tensor_parallel_size",
    "parallel.pp": "pp_size pipeline_parallel_size",
    "parallel.tp and parallel.pp": "world_size cp_size context_parallel_size auto_parallel auto_parallel_world_size",
    "hardware.count": "gpus_per_node",
    "dtype": "dtype logits_dtype quant_config quant_algo use_weight_only weight_only_precision",
    "limits.max_batch_size": "max_batch_size",
    "limits.max_input_len": "max_input_len",
    "limits.max_seq_len": "max_seq_len max_decoder_seq_len max_output_len max_num_tokens",
    "limits.max_beam_width": "max_beam_width",
    "limits": "build_config",
    "backend": "backend",
}


class TensorRtLlm(Backend):
    paged = True
    gives_logprobs = False
    forecast = staticmethod(forecast)

    def check_layout(self, config: Config, model: ModelSpec, findings: Findings) -> None:
        layout = config.settings.parallel
        if cause := _uneven(model, layout.tp):
            working = [tp for tp in range(1, model.num_heads + 1) if not _uneven(model, tp)]
            findings.add(_unsplittable(config, "parallel.tp", cause, working))
        if layout.pp > 1 and model.family in _ONE_STAGE:
            cause = f"cannot be used: TensorRT-LLM's {model.family} has no pipeline parallelism"
            findings.add(config.problem("parallel.pp", cause, {"parallel.pp": 1}, limit=1))
        elif (layers := model.num_layers) % layout.pp:
            working = [pp for pp in range(1, layers + 1) if layers % pp == 0]
            findings.add(_unsplittable(config, "parallel.pp", f"does not divide the model's {layers} layers", working))

    def generation_problems(self, generation: Generation, max_beam_width: int) -> Iterator[Problem]:
        """What TensorRT-LLM would change without failing, or cannot do."""
        beams = generation.num_beams
        if generation.temperature and (top_k := generation.top_k) > _MOST_TOP_K:
            cause, fixes = (
                f"exceeds TensorRT-LLM's {_MOST_TOP_K:,}",
                [{"generation.top_k": k} for k in (_MOST_TOP_K, 0)],
            )
            yield Problem(cause, fixes, "", "generation.top_k", top_k, _MOST_TOP_K)
        if max_beam_width > _MOST_BEAMS:
            cause = f"exceeds TensorRT-LLM's {_MOST_BEAMS:,}"
            yield Problem(cause, (), "Try fewer beams", "limits.max_beam_width", max_beam_width, _MOST_BEAMS)
        if beams > 1 and generation.stop:
            cause = "cannot be combined with {}: TensorRT-LLM's beam search sees tokens, not text"
            other = ("generation.num_beams", beams)
            yield Problem(cause, (), "Drop one of them", "generation.stop", generation.stop, other=other)

    def note_pool(self, engine: EngineSpec, device: Device, findings: Findings) -> None:
        """The forecast is for one request. This says how many the rest of the GPU holds."""
        if not (there := device.memory):
            return
        batch, ranks = engine.limits.max_batch_size, [rank.memory for rank in self.ranks(engine)]
        room = min(1 + int((there - rank.total) * POOL_SHARE // rank.kv_cache) for rank in ranks)
        if (held := min(room, batch)) > 0 and batch > 1:
            pool, tokens = held * max(rank.kv_cache for rank in ranks), held * request_tokens(engine)
            some = f"{held:,} of the batch's {batch:,} at full length; the rest wait"
            findings.notes.append(
                f"The KV cache is paged, and is forecast for one request. It will take up to {size(pool)} a rank: "
                f"{count(tokens, 'token')}, enough for {some if held < batch else 'a full batch'}."
            )


def owners(more: Mapping[str, str]) -> dict[str, str]:
    """By option, the setting that owns it."""
    return {name: owner for table in (_OWNED, more) for owner, names in table.items() for name in names.split()}


def restated(name: str, owner: str) -> str:
    return f"backend.options has {name}, which the Plan derives from {owner}. Drop it, and set {owner}."


def _uneven(model: ModelSpec, tp: int) -> str | None:
    if model.num_heads % tp:
        return f"does not divide the model's {model.num_heads} attention heads"
    if model.num_kv_heads % tp and tp % model.num_kv_heads:
        return f"is neither a divisor nor a multiple of the model's {model.num_kv_heads} KV heads"
    return (
        f"does not divide the model's {model.intermediate_size:,} MLP channels"
        if model.intermediate_size % tp
        else None
    )


def _unsplittable(config: Config, key: str, cause: str, working: list[int]) -> Problem:
    below = max(ways for ways in working if ways < config.values[key])
    cause += f", and TensorRT-LLM splits only evenly. The values that work are {', '.join(map(str, working))}"
    return config.problem(key, cause, {key: below})


def missing_mpi() -> list[Problem]:
    """Even one rank loads MPI twice, through mpi4py and through TensorRT-LLM's own library."""
    install = "Install Open MPI (openmpi-bin on Debian)"
    if (mpi := installed_mpi()) is None:
        return [Problem("TensorRT-LLM needs Open MPI, even for one rank", (), install)]
    if mpi.is_open_mpi:
        return []
    cause = f"TensorRT-LLM is linked against Open MPI, but mpi4py loads {mpi.vendor}, so each rank would be alone"
    return [Problem(cause, (), f"{install}; then `pip uninstall mpich`, or set MPI4PY_LIBMPI=libmpi.so.40")]
