"""Builds one rank's engine from its checkpoint, in a process of its own."""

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

_GRAPH_FRACTION = 0.2  # the share of the progress bar for writing the graph; the rest is TensorRT's


class RankBuildRequest(Frozen, frozen=True):
    """What the process that builds one rank is told."""

    engine: EngineSpec
    shard: Shard
    checkpoint: Path
    folder: Path
    cache_dir: Path
    device: int | None  # the GPU to build on, where the library needs one


def build_rank(request: RankBuildRequest, driver: Connection) -> MeasuredMemory | None:
    """Writes the rank's engine, and returns its measured sizes, or None if TensorRT did not log them.

    Meanwhile it sends the driver the fraction that is done, as a float.
    """
    log = TensorRtLog(library_of(request.engine).load())
    tensors = read_safetensors(rank_file(request.checkpoint, request.shard.rank))
    num_done = count(1)

    def on_tensor() -> None:
        driver.send(_GRAPH_FRACTION * next(num_done) / len(tensors))

    def on_compile_progress(fraction: float) -> None:
        driver.send(_GRAPH_FRACTION + (1 - _GRAPH_FRACTION) * fraction)

    with TemporaryDirectory(dir=request.folder) as scratch:
        weights_path = Path(scratch) / "weights.bin"
        model = write_decoder(GpuDialect, request.engine, request.shard, tensors, weights_path, on_tensor)
        onnx_path = Path(scratch) / "decoder.onnx"
        onnx_path.write_bytes(model.SerializeToString())
        serialized = _compile(request, model, onnx_path, log, on_compile_progress)
    (request.folder / f"rank{request.shard.rank}.engine").write_bytes(serialized)
    return _measured_memory(log)


def _measured_memory(log: TensorRtLog) -> MeasuredMemory | None:
    """Returns the sizes in TensorRT's log with this process's peak memory, or None if the log lacks any."""
    weight_totals = log.totals["Weights"]
    scratch_totals = log.totals["Activation"]
    if not weight_totals or len(scratch_totals) != len(PROFILES):
        return None
    # getrusage would count the peak of the process that started this one.
    peak_kib = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return MeasuredMemory(weight_totals[-1], dict(zip(PROFILES, scratch_totals, strict=True)), 1024 * int(peak_kib))


def _compile(
    request: RankBuildRequest,
    model: onnx.ModelProto,
    onnx_path: Path,
    log: TensorRtLog,
    report_progress: Callable[[float], None],
) -> Any:
    """Returns the serialized engine that TensorRT builds from the ONNX file. Raises Failed if TensorRT cannot.

    With standard TensorRT, it also reads and updates the timing cache.
    """
    engine = request.engine
    library = library_of(engine)
    trt = library.load()
    if request.device is not None:
        from pipeline.backends.tensorrt.cuda import select_device

        select_device(request.device)
        if engine.parallel.tp > 1 and has_nccl():
            import_module("nccl.core").get_version()  # loads its wheel, which TensorRT would not find by itself

    builder = trt.Builder(log.logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log.logger)  # it owns the weights, so it must outlive the build
    if not parser.parse_from_file(str(onnx_path)) and parser.num_errors:
        raise Failed(f"TensorRT could not read the graph: {parser.get_error(0).desc()}")
    log.check(network.num_outputs > 0, "read the graph")
    _allow_unfused_attention(trt, network)

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # float32 is asked for to get float32's precision
    if hasattr(trt.BuilderFlag, "REQUIRE_USER_ALLOCATION"):  # RTX's, which cannot capture a stream without it
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    monitor = _progress_monitor(trt, report_progress)  # it needs a name, since TensorRT keeps no reference
    config.progress_monitor = monitor
    ranges_by_profile = TensorRtOptions.of(engine).profiles
    for name in PROFILES:
        profile = builder.create_optimization_profile()
        for value in model.graph.input:
            profile.set_shape(value.name, *_shape_range(value, ranges_by_profile[name]))
        log.check(config.add_optimization_profile(profile) >= 0, f"take the {name} profile")

    assert engine.target
    if library is RTX:  # it times nothing until the engine is loaded
        config.num_compute_capabilities = 1
        log.check(config.set_compute_capability(trt.ComputeCapability(engine.target.sm), 0), "take the target")
        return log.check(builder.build_serialized_network(network, config), "build the engine")

    timings_path = request.cache_dir / "timings" / digest_of([engine.target, engine.versions[library.module]])
    timings = _load_timing_cache(config, timings_path, log)
    serialized = log.check(builder.build_serialized_network(network, config), "build the engine")
    _save_timing_cache(timings, timings_path)
    return serialized


def _allow_unfused_attention(trt: Any, network: Any) -> None:
    """Lets TensorRT decompose each attention layer, since float32 and some head sizes have no fused kernel."""
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.type == trt.LayerType.ATTENTION_INPUT:
            layer.__class__ = trt.IAttentionInputLayer
            layer.attention.decomposable = True


def _shape_range(value: onnx.ValueInfoProto, profile: Profile) -> list[tuple[int, ...]]:
    """Returns an input's minimum, optimal and maximum shapes.

    Dimensions of one name get one range, which TensorRT does not check.
    """
    ranges = []
    for dim in value.type.tensor_type.shape.dim:
        ranges.append(profile[dim.dim_param] if dim.dim_param else (dim.dim_value,) * 3)
    return list(zip(*ranges, strict=True))


def _save_timing_cache(timings: Any, path: Path) -> None:
    """Writes the timing cache for later builds, if the folder can be written."""
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        with hold_leases([path]):  # which tells `cache prune` that the file is ours
            write_atomically(path, bytes(timings.serialize()), shared=True)


def _load_timing_cache(config: Any, path: Path, log: TensorRtLog) -> Any:
    """Gives the config the timing cache of earlier builds, or a new one if that is unusable, and returns it."""
    with suppress(OSError, Failed):
        timings = log.check(config.create_timing_cache(path.read_bytes()), "read the timing cache")
        log.check(config.set_timing_cache(timings, ignore_mismatch=False), "use the timing cache")
        return timings
    timings = log.check(config.create_timing_cache(b""), "start a timing cache")
    log.check(config.set_timing_cache(timings, ignore_mismatch=False), "use the timing cache")
    return timings


def _progress_monitor(trt: Any, report_progress: Callable[[float], None]) -> Any:
    """Returns a monitor that reports the fraction that is done of the build's outermost phase."""
    steps_by_phase: dict[str, int] = {}

    class ProgressMonitor(trt.IProgressMonitor):  # type: ignore[misc]
        """Defined here, since its base class depends on the library."""

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            """Records how many steps a phase has, if it is an outermost one."""
            if not parent:
                steps_by_phase[phase] = steps

        def step_complete(self, phase: str, step: int) -> bool:
            """Reports the step, and returns True so that the build goes on."""
            if steps_by_phase.get(phase):
                report_progress((step + 1) / steps_by_phase[phase])
            return True

        def phase_finish(self, phase: str) -> None:
            steps_by_phase.pop(phase, None)

    return ProgressMonitor()
