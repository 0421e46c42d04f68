"""An engine's execution contexts: one for prefill, and one with its own CUDA graph for each batch size of decoding."""

import atexit
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.backends.tensorrt.cuda import Gpu
from pipeline.backends.tensorrt.library import TensorRtLog
from pipeline.backends.tensorrt.profiles import DECODE, PREFILL, PROFILES
from pipeline.errors import Failed
from pipeline.store.files import RUNTIME_CACHE_SUFFIX, write_atomically


class Shape(NamedTuple):
    rows: int
    tokens: int
    num_logits: int
    span: int
    first_slot: int


class Binding(NamedTuple):
    address: int
    dims: tuple[int, ...] | None = None  # None for an output


@dataclass
class _Context:
    handle: Any
    config: Any  # must outlive the handle
    captures: bool
    shape: Shape | None = None
    graph: Any = None


class Contexts:
    """Switching profiles is slow, and binding a context again voids its graph. They take turns at one scratch."""

    def __init__(
        self,
        trt: Any,
        engine: Any,
        gpu: Gpu,
        log: TensorRtLog,
        bindings: Callable[[Shape], Mapping[str, Binding]],
        communicator: Any,
        engine_file: Path,
        *,
        graphs: bool,
    ) -> None:
        self._trt, self._engine, self._gpu, self._log = trt, engine, gpu, log
        self._bindings, self._communicator, self._graphs = bindings, communicator, graphs
        self._scratch = gpu.zeros(engine.device_memory_size_v2, "TensorRT's workspace")
        self._open: dict[tuple[str, int], _Context] = {}
        self._config = engine.create_runtime_config()  # must outlive the cache that it makes
        self._is_rtx = hasattr(trt, "IRuntimeCache")
        self._kernels = self._runtime_cache(engine_file.with_suffix(RUNTIME_CACHE_SUFFIX)) if self._is_rtx else None

    def enqueue(self, shape: Shape) -> None:
        """A new shape first runs plainly, since TensorRT then does work that cannot be captured."""
        profile = PREFILL if shape.tokens > 1 or shape.first_slot else DECODE
        if (profile, shape.rows) not in self._open:
            self._open[profile, shape.rows] = self._create(profile)
        context = self._open[profile, shape.rows]

        def execute() -> None:
            self._log.check(context.handle.execute_async_v3(self._gpu.stream), "run a step")

        if shape != context.shape:
            self._bind(context, shape)
        elif context.graph is None and context.captures:
            try:
                context.graph = self._gpu.capture(execute)
            except Failed as failure:
                raise Failed(f"{failure}, while capturing a CUDA graph. Try backend.cuda_graphs=false.") from None
        execute() if context.graph is None else self._gpu.launch(context.graph)

    def _create(self, profile: str) -> _Context:
        trt, log, config = self._trt, self._log, self._engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        graphs = self._graphs and profile == DECODE
        if self._is_rtx:
            log.check(config.set_runtime_cache(self._kernels), "use its runtime cache")
            if graphs:  # RTX swaps in faster kernels as it compiles them, so only it knows when to capture
                config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        handle = log.check(self._engine.create_execution_context(config), "create a context")
        log.check(handle.set_optimization_profile_async(PROFILES.index(profile), self._gpu.stream), "select a profile")
        handle.set_device_memory(self._scratch, self._engine.device_memory_size_v2)
        if self._communicator:  # a collective call, which every rank reaches in the same step
            log.check(handle.set_communicator(self._communicator.capsule), "take the NCCL communicator")
        return _Context(handle, config, captures=graphs and not self._is_rtx)

    def _bind(self, context: _Context, shape: Shape) -> None:
        if context.graph is not None:
            self._gpu.discard(context.graph)
        for name, (address, dims) in self._bindings(shape).items():
            if dims:
                self._log.check(context.handle.set_input_shape(name, dims), f"take {list(dims)} for {name}")
            self._log.check(context.handle.set_tensor_address(name, address), f"bind {name}")
        unset = context.handle.infer_shapes()
        self._log.check(not unset, f"work out its shapes without {', '.join(unset)}")
        context.shape, context.graph = shape, None

    def _runtime_cache(self, path: Path) -> Any:
        """The kernels that RTX compiled in earlier runs. It passes over a damaged file, or another GPU's."""
        cache, found = self._log.check(self._config.create_runtime_cache(), "start a runtime cache"), b""
        with suppress(OSError):
            cache.deserialize(found := path.read_bytes())

        @atexit.register
        def keep() -> None:
            with suppress(OSError):  # the folder may be read-only
                if (serialized := cache.serialize()) is not None and bytes(serialized) != found:
                    write_atomically(path, bytes(serialized), shared=True)

        return cache
