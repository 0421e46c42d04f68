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


class StepShape(NamedTuple):
    """All that decides the shapes and addresses of a step's tensors."""

    rows: int
    tokens: int
    num_logits: int
    span: int  # the positions of the KV cache that attention covers
    first_slot: int


class Binding(NamedTuple):
    """The device address of an input or output, with an input's shape."""

    address: int
    dims: tuple[int, ...] | None = None  # None for an output


@dataclass
class _ExecutionContext:
    """One of TensorRT's execution contexts, with the shape that it is bound to and its CUDA graph."""

    handle: Any
    config: Any  # must outlive the handle
    captures: bool  # whether we capture its CUDA graph
    shape: StepShape | None = None
    graph: Any = None


class ExecutionContexts:
    """An engine's contexts, which are created on first use and share one workspace.

    There are several because switching profiles is slow, and because rebinding a context invalidates its CUDA graph.
    """

    def __init__(
        self,
        trt: Any,
        engine: Any,
        gpu: Gpu,
        log: TensorRtLog,
        bindings: Callable[[StepShape], Mapping[str, Binding]],
        communicator: Any,
        engine_file: Path,
        *,
        graphs: bool,
    ) -> None:
        """Allocates the workspace. `bindings` gives a step's tensors by name, and `graphs` turns CUDA graphs on."""
        self._trt = trt
        self._engine = engine
        self._gpu = gpu
        self._log = log
        self._bindings = bindings
        self._communicator = communicator
        self._uses_graphs = graphs
        self._scratch = gpu.zeros(engine.device_memory_size_v2, "TensorRT's workspace")
        self._contexts: dict[tuple[str, int], _ExecutionContext] = {}
        self._config = engine.create_runtime_config()  # must outlive the cache that it makes
        self._is_rtx = hasattr(trt, "IRuntimeCache")
        self._runtime_cache = None
        if self._is_rtx:
            self._runtime_cache = self._load_runtime_cache(engine_file.with_suffix(RUNTIME_CACHE_SUFFIX))

    def enqueue(self, shape: StepShape) -> None:
        """Enqueues one step on the stream. With graphs on, a decode step of a repeated shape runs as a CUDA graph.

        A new shape first runs without a graph, since TensorRT then does work that cannot be captured.
        """
        profile = PREFILL if shape.tokens > 1 or shape.first_slot else DECODE
        if (profile, shape.rows) not in self._contexts:
            self._contexts[profile, shape.rows] = self._create_context(profile)
        context = self._contexts[profile, shape.rows]

        def execute() -> None:
            self._log.check(context.handle.execute_async_v3(self._gpu.stream), "run a step")

        if shape != context.shape:
            self._bind(context, shape)
        elif context.graph is None and context.captures:
            try:
                context.graph = self._gpu.capture(execute)
            except Failed as failure:
                raise Failed(f"{failure}, while capturing a CUDA graph. Try backend.cuda_graphs=false.") from None

        if context.graph is None:
            execute()
        else:
            self._gpu.launch(context.graph)

    def _create_context(self, profile: str) -> _ExecutionContext:
        """Returns a new context for the named optimization profile."""
        trt = self._trt
        log = self._log
        config = self._engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        graphs = self._uses_graphs and profile == DECODE
        if self._is_rtx:
            log.check(config.set_runtime_cache(self._runtime_cache), "use its runtime cache")
            if graphs:  # RTX swaps in faster kernels as it compiles them, so only it knows when to capture
                config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        handle = log.check(self._engine.create_execution_context(config), "create a context")
        log.check(handle.set_optimization_profile_async(PROFILES.index(profile), self._gpu.stream), "select a profile")
        handle.set_device_memory(self._scratch, self._engine.device_memory_size_v2)
        if self._communicator:  # a collective call, which every rank reaches in the same step
            log.check(handle.set_communicator(self._communicator.capsule), "take the NCCL communicator")
        return _ExecutionContext(handle, config, captures=graphs and not self._is_rtx)

    def _bind(self, context: _ExecutionContext, shape: StepShape) -> None:
        """Sets the context's shapes and addresses for the step, and discards its CUDA graph."""
        if context.graph is not None:
            self._gpu.discard(context.graph)
        for name, (address, dims) in self._bindings(shape).items():
            if dims:
                self._log.check(context.handle.set_input_shape(name, dims), f"take {list(dims)} for {name}")
            self._log.check(context.handle.set_tensor_address(name, address), f"bind {name}")
        unset = context.handle.infer_shapes()
        self._log.check(not unset, f"work out its shapes without {', '.join(unset)}")
        context.shape = shape
        context.graph = None

    def _load_runtime_cache(self, path: Path) -> Any:
        """Returns the kernels that TensorRT-RTX compiled in earlier runs, and arranges to save them at exit.

        TensorRT-RTX ignores a damaged file, or another GPU's.
        """
        cache = self._log.check(self._config.create_runtime_cache(), "start a runtime cache")
        stored = b""
        with suppress(OSError):
            stored = path.read_bytes()
            cache.deserialize(stored)

        @atexit.register
        def save() -> None:
            """Writes the cache to its file, if it has changed."""
            with suppress(OSError):  # the folder may be read-only
                serialized = cache.serialize()
                if serialized is not None and bytes(serialized) != stored:
                    write_atomically(path, bytes(serialized), shared=True)

        return cache
