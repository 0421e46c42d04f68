"""Runs one rank's engine. Weights and the KV cache stay on the device, and every buffer is allocated once."""

from typing import Any

import numpy as np

from pipeline.backends.tensorrt.context import Binding, Contexts, Shape
from pipeline.backends.tensorrt.cuda import Buffer, Gpu
from pipeline.backends.tensorrt.library import TensorRtLog, TensorRtOptions, library_of
from pipeline.backends.tensorrt.profiles import PREFILL, TOP_K, cache_length, span_for
from pipeline.backends.tensorrt.sampler import GpuSampler
from pipeline.config import settings_of
from pipeline.errors import Failed
from pipeline.models.tensors import numpy_dtype
from pipeline.runtime.contiguous.step import SlotStep
from pipeline.runtime.engine_core import LoadContext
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
            cache_length(engine),
            engine.model.head_size,
        )
        self._token_bytes = self._channels * numpy_dtype(engine.checkpoint.dtype).itemsize
        self._slot_bytes = self._heads * self.length * self._token_bytes
        # Zeroed, because a masked position still gets multiplied, and must not hold NaN.
        self._address = gpu.zeros(len(self._names) * self._slots * self._slot_bytes, "The KV cache")
        self._whole = (self._slots * self._heads, self.length * self._token_bytes)
        self._written = [0] * self._slots  # beyond this position, a slot holds zeros

    def bindings(self, first_slot: int, rows: int) -> dict[str, Binding]:
        bound = {}
        for index, name in enumerate(self._names):
            address = self._address + (index * self._slots + first_slot) * self._slot_bytes
            bound[f"past_{name}"] = Binding(address, (rows, self._heads, self.length, self._channels))
            bound[f"present_{name}"] = Binding(address)  # updated in place
        return bound

    def prepare(self, step: SlotStep) -> None:
        """Makes the step's copies, and clears what earlier sequences left in its slots, which may be NaN."""
        for source, target, start, stop in step.copies:
            if stop > start:
                self._gpu.copy_box(
                    self._at(source, start), self._at(target, start), self._whole, self._box(start, stop)
                )
                self._written[target] = max(self._written[target], stop)
        for slot, past in enumerate(step.num_cached_tokens, step.first_slot):
            if self._written[slot] > past:
                self._gpu.zero_box(self._at(slot, past), self._whole, self._box(past, self._written[slot]))
            self._written[slot] = past + len(step.tokens[0])

    def _at(self, slot: int, position: int) -> int:
        return self._address + slot * self._slot_bytes + position * self._token_bytes

    def _box(self, start: int, stop: int) -> tuple[int, int, int]:
        """These positions of one slot, for every layer and head."""
        return len(self._names), self._heads, (stop - start) * self._token_bytes


class GpuExecutor:
    samples = True

    def __init__(self, loading: LoadContext) -> None:
        (plan, engine, folder, world, sharing), shard = loading, loading.shard
        target = sharing if isinstance(sharing, GpuExecutor) else None
        self._shard, self._world, self._hidden_size = shard, world, engine.model.hidden_size
        self._rope_switch, self._sinks = engine.rope_switch, engine.model.sinks
        library = library_of(engine)
        if (installed := library.version()) != (built := engine.versions[library.module]):
            raise Failed(f"its host has {library.title} {installed}, and the engine needs {built}. Install that one.")
        trt = library.load()
        devices = plan.launch.devices
        gpu = target._gpu if target else Gpu(devices[world.local_rank] if devices else world.local_rank)
        self._gpu: Gpu = gpu
        self._communicator: Any = target and target._communicator
        if engine.parallel.tp > 1 and not target:  # first, since TensorRT would not find NCCL's wheel by itself
            from pipeline.backends.tensorrt.communicator import Communicator

            self._communicator = Communicator(world, shard.tp_rank)
        log = TensorRtLog(trt)
        self._runtime = trt.Runtime(log.logger)  # must outlive the engine
        path = folder / f"rank{shard.rank}.engine"
        loaded = log.check(
            self._runtime.deserialize_cuda_engine(np.memmap(path, np.uint8, "r").data), "load the engine"
        )

        # An engine of builder 1 has a shorter chunk, a span at any length, and no `top`.
        tensors = {loaded.get_tensor_name(index) for index in range(loaded.num_io_tensors)}
        prefill = TensorRtOptions.of(engine).profiles[PREFILL]
        self.chunk, self._sliced = prefill["tokens"][2], "span" in prefill

        self._cache: _Cache = target._cache if target else _Cache(gpu, engine, shard)
        most, dtype = max(self.chunk, engine.limits.slots), numpy_dtype(engine.checkpoint.dtype)
        picked = max(engine.limits.num_logits, engine.limits.slots)
        sizes: dict[str, tuple[int, Any]] = {
            "input_ids": (most, np.int64),
            "position_ids": (most, np.int64),
            "rotary_rows": (most, np.int64),
            "key_positions": (self._cache.length, np.int64),
            "logit_positions": (most, np.int64),
            "hidden_in": (most * self._hidden_size, dtype),
            "hidden_out": (most * self._hidden_size, dtype),
            "logits": (picked * len(shard.vocab), np.float32),
            "best": (picked * 2, np.float32),
            "top": (picked * 2 * min(TOP_K, len(shard.vocab)), np.float32),  # never read, but an output must be bound
        }
        self._buffers = {name: gpu.buffer(*size, purpose=name) for name, size in sizes.items() if name in tensors}
        if shard.last_stage:
            self._sampler = GpuSampler(gpu, picked, engine.model.vocab_size, engine.parallel.tp, self._communicator)
        self._send("key_positions", np.arange(self._cache.length))
        graphs = settings_of(plan).backend.cuda_graphs
        self._contexts = Contexts(trt, loaded, gpu, log, self._bindings, self._communicator, path, graphs=graphs)
        gpu.synchronize()

    def _bindings(self, shape: Shape) -> dict[str, Binding]:
        inputs = {
            "input_ids": (shape.rows, shape.tokens),
            "position_ids": (shape.rows, shape.tokens),
            "rotary_rows": (shape.rows, shape.tokens),
            "key_positions": (shape.span,),
            "logit_positions": (shape.num_logits,),
            "hidden_in": (shape.rows, shape.tokens, self._hidden_size),
        }
        bound = {name: Binding(buffer.address, inputs.get(name)) for name, buffer in self._buffers.items()}
        return bound | self._cache.bindings(shape.first_slot, shape.rows)

    def forward(self, step: SlotStep) -> Array | None:
        shard, rows, tokens = self._shard, len(step.tokens), len(step.tokens[0])
        self._cache.prepare(step)
        self._send("position_ids", np.add.outer(step.num_cached_tokens, np.arange(tokens)))
        if self._rope_switch:
            self._send("rotary_rows", step.rotary_rows(self._rope_switch))
        if shard.last_stage:
            self._send("logit_positions", np.arange(tokens - step.num_logits, tokens))
        if shard.first_stage:
            self._send("input_ids", np.array(step.tokens))
        else:
            buffer = self._buffers["hidden_in"]
            self._world.receive(hidden := buffer.front(rows, tokens, self._hidden_size))
            self._gpu.upload(buffer, hidden)

        needed = max(step.num_cached_tokens) + tokens + self._sinks
        span = span_for(needed, self._cache.length) if self._sliced else self._cache.length
        self._contexts.enqueue(Shape(rows, tokens, step.num_logits, span, step.first_slot))
        if not shard.last_stage:
            self._world.send_next(self._fetch(self._buffers["hidden_out"], rows, tokens, self._hidden_size))
            return None
        if step.sampling is not None:
            self._sampler.enqueue(self._buffers["logits"].address, step.sampling)
            return self._fetch(self._sampler.tokens, rows, step.num_logits)
        name, width = ("best", 2) if step.greedy else ("logits", len(shard.vocab))
        return self._fetch(self._buffers[name], rows, step.num_logits, width)

    def device_memory(self) -> int:
        return self._gpu.taken()

    def _send(self, name: str, values: Array) -> None:
        front = self._buffers[name].front(*values.shape)
        front[:] = values
        self._gpu.upload(self._buffers[name], front)

    def _fetch(self, buffer: Buffer, *shape: int) -> Array:
        front = buffer.front(*shape)
        self._gpu.download(buffer, front)
        self._world.waiting = self._world.layout.tp > 1  # the stream may be waiting for another rank
        self._gpu.synchronize()
        self._world.waiting = False
        return front
