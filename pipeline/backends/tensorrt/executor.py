"""Runs one rank's engine. Weights and the KV cache stay on the device, and every buffer is allocated once."""

from pathlib import Path
from typing import Any

import numpy as np

from pipeline.backends.tensorrt.context import Binding, Context, Shape
from pipeline.backends.tensorrt.cuda import Gpu
from pipeline.backends.tensorrt.library import Log, library_of
from pipeline.backends.tensorrt.profiles import DECODE, PREFILL, PROFILES, cache_length, span_for
from pipeline.errors import Failed
from pipeline.models.tensors import numpy_dtype
from pipeline.runtime.step import Copy, Step
from pipeline.runtime.world import World
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Array
from pipeline.spec.model import Shard


class _Cache:
    """[layer and kind, slot, head, position, channel], in one allocation."""

    def __init__(self, gpu: Gpu, engine: EngineSpec, shard: Shard) -> None:
        self._gpu, self._slots = gpu, engine.limits.slots
        self._names = [f"{kind}_{layer}" for layer in range(len(shard.layers)) for kind in ("key", "value")]
        self._heads, self.length, self._channels = (
            len(shard.kv_heads),
            cache_length(engine.limits),
            engine.model.head_size,
        )
        self._token_bytes = self._channels * numpy_dtype(engine.checkpoint.dtype).itemsize
        self._slot_bytes = self._heads * self.length * self._token_bytes
        # Zeroed, because a masked position still gets multiplied, and must not hold NaN.
        self._address = gpu.zeros(len(self._names) * self._slots * self._slot_bytes, "The KV cache")

    def bindings(self, first_slot: int, rows: int) -> dict[str, Binding]:
        bound = {}
        for index, name in enumerate(self._names):
            address = self._address + (index * self._slots + first_slot) * self._slot_bytes
            bound[f"past_{name}"] = Binding(address, (rows, self._heads, self.length, self._channels))
            bound[f"present_{name}"] = Binding(address)  # updated in place
        return bound

    def copy(self, copy: Copy) -> None:
        """For every layer and head, in one call."""
        start = self._address + copy.start * self._token_bytes
        self._gpu.copy_box(
            start + copy.source * self._slot_bytes,
            start + copy.target * self._slot_bytes,
            whole=(self._slots * self._heads, self.length * self._token_bytes),
            box=(len(self._names), self._heads, (copy.stop - copy.start) * self._token_bytes),
        )


class GpuExecutor:
    def __init__(self, engine: EngineSpec, shard: Shard, folder: Path, world: World, device: int, graphs: bool) -> None:
        self._shard, self._world, self._hidden_size = shard, world, engine.model.hidden_size
        library = library_of(engine)
        if (installed := library.version()) != (built := engine.versions[library.module]):
            raise Failed(f"its host has {library.title} {installed}, and the engine needs {built}. Install that one.")
        trt = library.load()
        self._gpu = gpu = Gpu(device)
        if engine.parallel.tp > 1:  # first, since that loads NCCL's wheel, which TensorRT would not find by itself
            from pipeline.backends.tensorrt.communicator import Communicator

            self._communicator = Communicator(world, shard.tp_rank)
        self._log = log = Log(trt)
        self._runtime = trt.Runtime(log.logger)  # must outlive the engine
        serialized = np.memmap(folder / f"rank{shard.rank}.engine", np.uint8, "r")
        self._engine = log.check(self._runtime.deserialize_cuda_engine(serialized.data), "load the engine")

        self._cache = _Cache(gpu, engine, shard)
        most, dtype = max(engine.limits.chunk, engine.limits.slots), numpy_dtype(engine.checkpoint.dtype)
        sizes: dict[str, tuple[int, Any]] = {
            "input_ids": (most, np.int64),
            "position_ids": (most, np.int64),
            "key_positions": (self._cache.length, np.int64),
            "logit_positions": (most, np.int64),
            "hidden_in": (most * self._hidden_size, dtype),
            "hidden_out": (most * self._hidden_size, dtype),
            "logits": (max(engine.limits.picked, engine.limits.slots) * len(shard.vocab), np.float32),
            "best": (most * 2, np.float32),
        }
        tensors = {self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)}
        self._buffers = {name: gpu.buffer(*size, purpose=name) for name, size in sizes.items() if name in tensors}
        self._send("key_positions", np.arange(self._cache.length))
        self._contexts = self._open_contexts(trt, engine, graphs)
        gpu.synchronize()

    def _open_contexts(self, trt: Any, engine: EngineSpec, graphs: bool) -> dict[str, Context]:
        """One for each profile, since switching profiles is slow. They take turns, so they share their scratch."""
        gpu, log, contexts = self._gpu, self._log, {}
        scratch_bytes = self._engine.device_memory_size_v2
        scratch = gpu.zeros(scratch_bytes, "TensorRT's workspace")
        self._configs = []  # each must outlive its context
        for index, name in enumerate(PROFILES):
            self._configs.append(config := self._engine.create_runtime_config())
            config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
            captured = graphs and name == DECODE
            # RTX swaps in faster kernels as it compiles them, so only it knows when a graph is worth capturing.
            if captured and hasattr(trt, "CudaGraphStrategy"):
                config.cuda_graph_strategy, captured = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE, False
            context = log.check(self._engine.create_execution_context(config), "create a context")
            log.check(context.set_optimization_profile_async(index, gpu.stream), f"select the {name} profile")
            context.set_device_memory(scratch, scratch_bytes)
            if engine.parallel.tp > 1:
                log.check(context.set_communicator(self._communicator.capsule), "take the NCCL communicator")
            contexts[name] = Context(context, gpu, log, self._bindings, graphs=captured)
        return contexts

    def _bindings(self, shape: Shape) -> dict[str, Binding]:
        inputs = {
            "input_ids": (shape.rows, shape.tokens),
            "position_ids": (shape.rows, shape.tokens),
            "key_positions": (shape.span,),
            "logit_positions": (shape.picked,),
            "hidden_in": (shape.rows, shape.tokens, self._hidden_size),
        }
        bound = {name: Binding(buffer.address, inputs.get(name)) for name, buffer in self._buffers.items()}
        return bound | self._cache.bindings(shape.first_slot, shape.rows)

    def forward(self, step: Step) -> Array | None:
        shard, rows, tokens = self._shard, len(step.tokens), len(step.tokens[0])
        for copy in step.copies:
            if copy.stop > copy.start:
                self._cache.copy(copy)
        self._send("position_ids", np.add.outer(step.past, np.arange(tokens)))
        if shard.last_stage:
            self._send("logit_positions", np.arange(tokens - step.picked, tokens))
        if shard.first_stage:
            self._send("input_ids", np.array(step.tokens))
        else:
            buffer = self._buffers["hidden_in"]
            self._world.receive(hidden := buffer.front(rows, tokens, self._hidden_size))
            self._gpu.upload(buffer, hidden)

        shape = Shape(rows, tokens, step.picked, span_for(max(step.past) + tokens, self._cache.length), step.first_slot)
        self._contexts[PREFILL if tokens > 1 or step.first_slot else DECODE].enqueue(shape)
        if not shard.last_stage:
            self._world.send_next(self._fetch("hidden_out", rows, tokens, self._hidden_size))
            return None
        name, width = ("best", 2) if step.greedy else ("logits", len(shard.vocab))
        return self._fetch(name, rows, step.picked, width)

    def device_memory(self) -> int:
        return self._gpu.taken()

    def _send(self, name: str, values: Array) -> None:
        front = self._buffers[name].front(*values.shape)
        front[:] = values
        self._gpu.upload(self._buffers[name], front)

    def _fetch(self, name: str, *shape: int) -> Array:
        front = self._buffers[name].front(*shape)
        self._gpu.download(self._buffers[name], front)
        self._world.waiting = self._world.layout.tp > 1  # the stream may be waiting for another rank
        self._gpu.synchronize()
        self._world.waiting = False
        return front
