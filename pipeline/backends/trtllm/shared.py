"""The rules that TensorRT-LLM's two backends share."""

from collections.abc import Mapping

from pipeline.backends.trtllm.memory import POOL_SHARE, request_tokens
from pipeline.config.compose import Config
from pipeline.errors import Problems
from pipeline.planning import memory
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.findings import Findings
from pipeline.spec.hardware import Device
from pipeline.spec.model import ModelSpec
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


def owners(more: Mapping[str, str]) -> dict[str, str]:
    """By option, the setting that owns it."""
    return {name: owner for table in (_OWNED, more) for owner, names in table.items() for name in names.split()}


def restated(name: str, owner: str) -> str:
    return f"backend.options has {name}, which the Plan derives from {owner}. Drop it, and set {owner}."


def check_layout(config: Config, model: ModelSpec, findings: Findings) -> None:
    layout = config.settings.parallel
    if cause := _uneven(model, layout.tp):
        working = [tp for tp in range(1, model.num_heads + 1) if not _uneven(model, tp)]
        findings.add(
            f"{config.cite('parallel.tp')} {cause}, and TensorRT-LLM splits only evenly. "
            f"{_suggest('tp', layout.tp, working)}"
        )
    if layout.pp > 1 and model.family in _ONE_STAGE:
        findings.add(
            f"{config.cite('parallel.pp')} cannot be used: TensorRT-LLM's {model.family} has no pipeline parallelism. "
            "Try parallel.pp=1."
        )
    elif model.num_layers % layout.pp:
        working = [pp for pp in range(1, model.num_layers + 1) if model.num_layers % pp == 0]
        findings.add(
            f"{config.cite('parallel.pp')} does not divide the model's {model.num_layers} layers, and TensorRT-LLM "
            f"splits only evenly. {_suggest('pp', layout.pp, working)}"
        )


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


def _suggest(way: str, asked: int, working: list[int]) -> str:
    below = max(ways for ways in working if ways < asked)
    return f"The values that work are {', '.join(map(str, working))}. Try parallel.{way}={below}."


def check_generation(generation: Generation, engine: EngineSpec) -> None:
    """What TensorRT-LLM would change without failing, or cannot do."""
    problems, beams, width = Problems(), generation.num_beams, engine.limits.max_beam_width
    if generation.temperature and generation.top_k > _MOST_TOP_K:
        problems.add(
            f"generation.top_k={generation.top_k} exceeds TensorRT-LLM's {_MOST_TOP_K:,}. "
            f"Try generation.top_k={_MOST_TOP_K}, or 0 to keep every token."
        )
    if width > _MOST_BEAMS:
        problems.add(f"limits.max_beam_width={width} exceeds TensorRT-LLM's {_MOST_BEAMS:,}. Try fewer beams.")
    if beams > 1 and generation.stop:
        problems.add(
            f"generation.stop cannot be combined with generation.num_beams={beams}: TensorRT-LLM's beam search "
            "sees tokens, not text. Drop one of them."
        )
    if engine.backend == "trtllm_torch" and beams < width:
        problems.add(
            f"generation.num_beams={beams} differs from limits.max_beam_width={width}, and backend=trtllm_torch "
            f"needs them equal. Try generation.num_beams={width} or limits.max_beam_width={beams}."
        )
    problems.check()


def missing_mpi() -> list[str]:
    """Even one rank loads MPI twice, through mpi4py and through TensorRT-LLM's own library."""
    if (mpi := installed_mpi()) is None:
        return ["TensorRT-LLM needs Open MPI, even for one rank. Install it (openmpi-bin on Debian)."]
    if not mpi.is_open_mpi:
        return [
            f"TensorRT-LLM is linked against Open MPI, but mpi4py loads {mpi.vendor}, so each rank would be alone in "
            "its world. Install Open MPI (openmpi-bin on Debian); then `pip uninstall mpich`, or set "
            "MPI4PY_LIBMPI=libmpi.so.40."
        ]
    return []


def note_pool(engine: EngineSpec, device: Device, findings: Findings) -> None:
    """The forecast is for one request. This says how many the rest of the GPU holds."""
    if not (there := device.memory):
        return
    batch = engine.limits.max_batch_size
    ranks = [rank.memory for rank in memory.forecast(engine)]
    room = min(1 + int((there - rank.total) * POOL_SHARE // rank.kv_cache) for rank in ranks)
    if (held := min(room, batch)) > 0 and batch > 1:
        pool, tokens = held * max(rank.kv_cache for rank in ranks), held * request_tokens(engine)
        enough = f"{held:,} of the batch's {batch:,} at full length; the rest wait" if held < batch else "a full batch"
        findings.notes.append(
            f"The KV cache is paged, and is forecast for one request. It will take up to {size(pool)} a rank: "
            f"{count(tokens, 'token')}, enough for {enough}."
        )
