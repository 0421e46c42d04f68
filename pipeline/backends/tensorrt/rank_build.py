"""One rank's engine, from its checkpoint. It runs in a process of its own."""

from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx

from pipeline.backends.tensorrt.dialect import GpuDialect
from pipeline.backends.tensorrt.library import RTX, TensorRtLog, TensorRtOptions, library_of
from pipeline.backends.tensorrt.profiles import PROFILES, Profile
from pipeline.errors import Failed
from pipeline.graph.onnx.ops import write_decoder
from pipeline.models.checkpoint import rank_file
from pipeline.models.tensors import read_safetensors
from pipeline.spec.artifacts import EngineSpec, MeasuredMemory
from pipeline.spec.base import Frozen
from pipeline.spec.model import Shard
from pipeline.store.digests import digest_of
from pipeline.store.files import write_atomically
from pipeline.store.locks import hold_leases
from pipeline.system.gpus import has_nccl

_GRAPH_SHARE = 0.2  # of the progress bar; the rest is TensorRT's


class BuildRequest(Frozen, frozen=True):
    engine: EngineSpec
    shard: Shard
    checkpoint: Path
    folder: Path
    cache_dir: Path
    device: int | None


def build_rank(request: BuildRequest, driver: Connection) -> MeasuredMemory | None:
    """Sends the share that is done, as it goes. Returns the figures in TensorRT's log, if it has them."""
    progress, log = driver.send, TensorRtLog(library_of(request.engine).load())
    tensors = read_safetensors(rank_file(request.checkpoint, request.shard.rank))
    done = count(1)
    with TemporaryDirectory(dir=request.folder) as scratch:
        graph, weights = Path(scratch) / "decoder.onnx", Path(scratch) / "weights.bin"
        model = write_decoder(
            GpuDialect,
            request.engine,
            request.shard,
            tensors,
            weights,
            lambda: progress(_GRAPH_SHARE * next(done) / len(tensors)),
        )
        graph.write_bytes(model.SerializeToString())
        serialized = _compile(
            request, model, graph, log, lambda share: progress(_GRAPH_SHARE + (1 - _GRAPH_SHARE) * share)
        )
    (request.folder / f"rank{request.shard.rank}.engine").write_bytes(serialized)
    weight_totals, scratch_totals = log.totals["Weights"], log.totals["Activation"]
    if not weight_totals or len(scratch_totals) != len(PROFILES):
        return None
    # getrusage would count the peak of the process that started this one.
    peak_kib = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return MeasuredMemory(weight_totals[-1], dict(zip(PROFILES, scratch_totals, strict=True)), 1024 * int(peak_kib))


def _compile(
    request: BuildRequest, model: onnx.ModelProto, graph: Path, log: TensorRtLog, progress: Callable[[float], None]
) -> Any:
    engine, library = request.engine, library_of(request.engine)
    trt = library.load()
    if request.device is not None:
        from pipeline.backends.tensorrt.cuda import select_device

        select_device(request.device)
        if engine.parallel.tp > 1 and has_nccl():
            import_module("nccl.core").get_version()  # loads its wheel, which TensorRT would not find by itself
    builder = trt.Builder(log.logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log.logger)
    if not parser.parse_from_file(str(graph)) and parser.num_errors:
        raise Failed(f"TensorRT could not read the graph: {parser.get_error(0).desc()}")
    log.check(network.num_outputs > 0, "read the graph")
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.type == trt.LayerType.ATTENTION_INPUT:
            layer.__class__ = trt.IAttentionInputLayer
            layer.attention.decomposable = True  # float32 and some head sizes have no fused kernel

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # float32 is asked for to get float32's precision
    if hasattr(trt.BuilderFlag, "REQUIRE_USER_ALLOCATION"):  # RTX's, which cannot capture a stream without it
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    config.progress_monitor = monitor = _monitor(trt, progress)  # noqa: F841 (TensorRT keeps no reference)
    for name in PROFILES:
        profile = builder.create_optimization_profile()
        for value in model.graph.input:
            profile.set_shape(value.name, *_bounds(value, TensorRtOptions.of(engine).profiles[name]))
        log.check(config.add_optimization_profile(profile) >= 0, f"take the {name} profile")

    assert engine.target
    if library is RTX:  # it times nothing until the engine is loaded
        config.num_compute_capabilities = 1
        log.check(config.set_compute_capability(trt.ComputeCapability(engine.target.sm), 0), "take the target")
        return log.check(builder.build_serialized_network(network, config), "build the engine")
    path = request.cache_dir / "timings" / digest_of([engine.target, engine.versions[library.module]])
    timings = _attach_timings(config, path, log)
    serialized = log.check(builder.build_serialized_network(network, config), "build the engine")
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        with hold_leases([path]):  # which tells `cache prune` that the file is ours
            write_atomically(path, bytes(timings.serialize()), shared=True)
    return serialized


def _bounds(value: onnx.ValueInfoProto, profile: Profile) -> list[tuple[int, ...]]:
    """Dimensions of one name get one range. TensorRT does not check that."""
    dims = [
        profile[dim.dim_param] if dim.dim_param else (dim.dim_value,) * 3 for dim in value.type.tensor_type.shape.dim
    ]
    return list(zip(*dims, strict=True))


def _attach_timings(config: Any, path: Path, log: TensorRtLog) -> Any:
    """Those of earlier builds on this GPU, unless they are missing or damaged."""
    with suppress(OSError, Failed):
        timings = log.check(config.create_timing_cache(path.read_bytes()), "read the timing cache")
        log.check(config.set_timing_cache(timings, ignore_mismatch=False), "use the timing cache")
        return timings
    timings = log.check(config.create_timing_cache(b""), "start a timing cache")
    log.check(config.set_timing_cache(timings, ignore_mismatch=False), "use the timing cache")
    return timings


def _monitor(trt: Any, progress: Callable[[float], None]) -> Any:
    outermost: dict[str, int] = {}

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            if not parent:
                outermost[phase] = steps

        def step_complete(self, phase: str, step: int) -> bool:
            if outermost.get(phase):
                progress((step + 1) / outermost[phase])
            return True

        def phase_finish(self, phase: str) -> None:
            outermost.pop(phase, None)

    return Monitor()
