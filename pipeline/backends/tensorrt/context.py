"""An execution context that stays on one profile, and replays a step as a CUDA graph while its shape holds."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pipeline.backends.tensorrt.cuda import Gpu
from pipeline.backends.tensorrt.library import Log
from pipeline.errors import Failed


class Shape(NamedTuple):
    rows: int
    tokens: int
    picked: int
    span: int
    first_slot: int


class Binding(NamedTuple):
    address: int
    dims: tuple[int, ...] | None = None  # None for an output


class Context:
    def __init__(
        self, context: Any, gpu: Gpu, log: Log, bindings: Callable[[Shape], Mapping[str, Binding]], *, graphs: bool
    ) -> None:
        self._context, self._gpu, self._log = context, gpu, log
        self._bindings, self._graphs = bindings, graphs
        self._shape: Shape | None = None
        self._graph: Any = None

    def enqueue(self, shape: Shape) -> None:
        """A new shape first runs plainly, since TensorRT then does work that cannot be captured."""
        if shape != self._shape:
            self._bind(shape)
        elif self._graph is None and self._graphs:
            try:
                self._graph = self._gpu.capture(self._execute)
            except Failed as failure:
                raise Failed(f"{failure}, while capturing a CUDA graph. Try backend.cuda_graphs=false.") from None
        if self._graph is None:
            self._execute()
        else:
            self._gpu.launch(self._graph)

    def _bind(self, shape: Shape) -> None:
        if self._graph is not None:  # a graph is void once its context changes
            self._gpu.discard(self._graph)
            self._graph = None
        for name, (address, dims) in self._bindings(shape).items():
            if dims:
                self._log.check(self._context.set_input_shape(name, dims), f"take {list(dims)} for {name}")
            self._log.check(self._context.set_tensor_address(name, address), f"bind {name}")
        unset = self._context.infer_shapes()
        self._log.check(not unset, f"work out its shapes without {', '.join(unset)}")
        self._shape = shape

    def _execute(self) -> None:
        self._log.check(self._context.execute_async_v3(self._gpu.stream), "run a step")
