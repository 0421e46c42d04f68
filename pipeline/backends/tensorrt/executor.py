"""Runs one rank's engine. Weights and the KV cache stay on the device, and every buffer is allocated once."""

from typing import Any

import numpy as np

from pipeline.backends.tensorrt.context import Binding, ExecutionContexts, StepShape
from pipeline.backends.tensorrt.cuda import Buffer, Gpu
from pipeline.backends.tensorrt.library import TensorRtLog, TensorRtOptions, library_of
from pipeline.backends.tensorrt.profiles import PREFILL, TOP_K, cache_length, span_for
from pipeline.backends.tensorrt.sampler import GpuSampler
from pipeline.config import settings_of
from pipeline.errors import Failed
from pipeline.models.tensors import numpy_dtype
from pipeline.runtime.contiguous.step import SlotStep
from pipeline.runtime.engine_core import LoadContext
from pipeline.runtime.step import SamplingParams
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Array
from pipeline.spec.model import Shard


class _DeviceKvCache:
    """The KV cache as one allocation of [layer's keys or values, slot, head, position, channel]."""

    def __init__(self, gpu: Gpu, engine: EngineSpec, shard: Shard) -> None:
        self.length = cache_length(engine)
        self._gpu = gpu
        self._num_slots = engine.limits.slots
        self._num_heads = len(shard.kv_heads)
        self._head_size = engine.model.head_size
        self._names = [f"{kind}_{layer}" for layer in range(len(shard.layers)) for kind in ("key", "value")]
        self._token_bytes = self._head_size * numpy_dtype(engine.checkpoint.dtype).itemsize  # one head's share
        self._slot_bytes = self._num_heads * self.length * self._token_bytes
        # Zeroed, because a masked position still gets multiplied, and must not hold NaN.
        self._address = gpu.zeros(len(self._names) * self._num_slots * self._slot_bytes, "The KV cache")
        self._plane_shape = (self._num_slots * self._num_heads, self.length * self._token_bytes)
        self._num_written = [0] * self._num_slots  # the positions written in each slot; the rest hold zeros

    def bindings(self, first_slot: int, num_rows: int) -> dict[str, Binding]:
        """Returns the cache's inputs and outputs by name, for a step over these slots."""
        bindings = {}
        for index, name in enumerate(self._names):
            address = self._address + (index * self._num_slots + first_slot) * self._slot_bytes
            bindings[f"past_{name}"] = Binding(address, (num_rows, self._num_heads, self.length, self._head_size))
            bindings[f"present_{name}"] = Binding(address)  # updated in place
        return bindings

    def prepare(self, step: SlotStep) -> None:
        """Enqueues the step's copies, and zeroes what earlier sequences left in its slots, since that may be NaN."""
        for source, target, start, stop in step.copies:
            if stop > start:
                source_address = self._address_of(source, start)
                target_address = self._address_of(target, start)
                self._gpu.copy_box(source_address, target_address, self._plane_shape, self._box(start, stop))
                self._num_written[target] = max(self._num_written[target], stop)
        for slot, num_cached in enumerate(step.num_cached_tokens, step.first_slot):
            if self._num_written[slot] > num_cached:
                stale = self._box(num_cached, self._num_written[slot])
                self._gpu.zero_box(self._address_of(slot, num_cached), self._plane_shape, stale)
            self._num_written[slot] = num_cached + len(step.tokens[0])

    def _address_of(self, slot: int, position: int) -> int:
        """Returns the address of a slot's position, in the first head of the first layer's keys."""
        return self._address + slot * self._slot_bytes + position * self._token_bytes

    def _box(self, start: int, stop: int) -> tuple[int, int, int]:
        """Returns the box that covers these positions of one slot, in every layer and head."""
        return len(self._names), self._num_heads, (stop - start) * self._token_bytes


class GpuExecutor:
    """One rank's TensorRT engine and contiguous KV cache, and the forward pass over them."""

    samples = True

    def __init__(self, loading: LoadContext) -> None:
        """Loads the engine and allocates the buffers. A draft model shares its target's GPU, NCCL and KV cache."""
        engine = loading.engine
        shard = loading.shard
        world = loading.world
        target = loading.kv_cache_owner if isinstance(loading.kv_cache_owner, GpuExecutor) else None
        self._shard = shard
        self._world = world
        self._hidden_size = engine.model.hidden_size
        self._rope_switch = engine.rope_switch
        self._sink_positions = int(engine.model.sinks)

        trt = _load_library(engine)
        gpu = target._gpu if target else _open_gpu(loading)
        self._gpu: Gpu = gpu
        # This comes before the engine, since TensorRT would not find NCCL's wheel by itself.
        self._communicator: Any = target._communicator if target else _open_communicator(loading)

        log = TensorRtLog(trt)
        self._runtime = trt.Runtime(log.logger)  # must outlive the engine
        path = loading.folder / f"rank{shard.rank}.engine"
        trt_engine = log.check(
            self._runtime.deserialize_cuda_engine(np.memmap(path, np.uint8, "r").data), "load the engine"
        )

        # These are read from the engine, since an older one has a shorter chunk, a span at any length, and no `top`.
        tensor_names = {trt_engine.get_tensor_name(index) for index in range(trt_engine.num_io_tensors)}
        prefill = TensorRtOptions.of(engine).profiles[PREFILL]
        self.chunk = prefill["tokens"][2]
        self._slices_cache = "span" in prefill

        self._cache: _DeviceKvCache = target._cache if target else _DeviceKvCache(gpu, engine, shard)
        max_logit_rows = max(engine.limits.num_logits, engine.limits.slots)
        self._buffers = self._allocate_buffers(engine, tensor_names, max_logit_rows)
        if shard.last_stage:
            vocab_size = engine.model.vocab_size
            self._sampler = GpuSampler(gpu, max_logit_rows, vocab_size, engine.parallel.tp, self._communicator)
        self._upload("key_positions", np.arange(self._cache.length))

        graphs = settings_of(loading.plan).backend.cuda_graphs
        self._contexts = ExecutionContexts(
            trt, trt_engine, gpu, log, self._bindings, self._communicator, path, graphs=graphs
        )
        gpu.synchronize()

    def forward(self, step: SlotStep) -> Array | None:
        """Runs a step. Returns this rank's logits, which the next step overwrites, or None before the last stage.

        A greedy or sampled step returns only a pair for each row of logits: the best logit, and the chosen token.
        """
        num_rows = len(step.tokens)
        num_tokens = len(step.tokens[0])
        self._cache.prepare(step)
        self._upload_inputs(step, num_rows, num_tokens)

        span = self._cache.length
        if self._slices_cache:
            span = span_for(max(step.num_cached_tokens) + num_tokens + self._sink_positions, self._cache.length)
        self._contexts.enqueue(StepShape(num_rows, num_tokens, step.num_logits, span, step.first_slot))

        if not self._shard.last_stage:
            self._world.send_next(self._download(self._buffers["hidden_out"], num_rows, num_tokens, self._hidden_size))
            return None
        if step.sampling is not None:
            return self._sample(step.sampling).reshape(num_rows, step.num_logits, 2)
        if step.greedy:
            return self._download(self._buffers["best"], num_rows, step.num_logits, 2)
        return self._download(self._buffers["logits"], num_rows, step.num_logits, len(self._shard.vocab))

    def device_memory(self) -> int:
        """Returns the bytes that this rank holds on its GPU."""
        return self._gpu.used_bytes()

    def _allocate_buffers(self, engine: EngineSpec, tensor_names: set[str], max_logit_rows: int) -> dict[str, Buffer]:
        """Returns a buffer for each input and output that the engine has, other than the KV cache."""
        max_tokens = max(self.chunk, engine.limits.slots)
        dtype = numpy_dtype(engine.checkpoint.dtype)
        vocab_size = len(self._shard.vocab)
        sizes: dict[str, tuple[int, Any]] = {
            "input_ids": (max_tokens, np.int64),
            "position_ids": (max_tokens, np.int64),
            "rotary_rows": (max_tokens, np.int64),
            "key_positions": (self._cache.length, np.int64),
            "logit_positions": (max_tokens, np.int64),
            "hidden_in": (max_tokens * self._hidden_size, dtype),
            "hidden_out": (max_tokens * self._hidden_size, dtype),
            "logits": (max_logit_rows * vocab_size, np.float32),
            "best": (_tokens_offset(max_logit_rows) + max_logit_rows, np.float32),  # sampled tokens follow the pairs
            "top": (max_logit_rows * 2 * min(TOP_K, vocab_size), np.float32),  # never read, but it must be bound
        }
        return {name: self._gpu.buffer(*size, purpose=name) for name, size in sizes.items() if name in tensor_names}

    def _bindings(self, shape: StepShape) -> dict[str, Binding]:
        """Returns every input and output of the engine by name, for a step of this shape."""
        input_dims = {
            "input_ids": (shape.rows, shape.tokens),
            "position_ids": (shape.rows, shape.tokens),
            "rotary_rows": (shape.rows, shape.tokens),
            "key_positions": (shape.span,),
            "logit_positions": (shape.num_logits,),
            "hidden_in": (shape.rows, shape.tokens, self._hidden_size),
        }
        bindings = {name: Binding(buffer.address, input_dims.get(name)) for name, buffer in self._buffers.items()}
        return bindings | self._cache.bindings(shape.first_slot, shape.rows)

    def _upload_inputs(self, step: SlotStep, num_rows: int, num_tokens: int) -> None:
        """Uploads the step's positions, and its token ids or the previous pipeline stage's hidden states."""
        self._upload("position_ids", np.add.outer(step.num_cached_tokens, np.arange(num_tokens)))
        if self._rope_switch:
            self._upload("rotary_rows", step.rotary_rows(self._rope_switch))
        if self._shard.last_stage:
            self._upload("logit_positions", np.arange(num_tokens - step.num_logits, num_tokens))
        if self._shard.first_stage:
            self._upload("input_ids", np.array(step.tokens))
        else:
            buffer = self._buffers["hidden_in"]
            hidden = buffer.view(num_rows, num_tokens, self._hidden_size)
            self._world.receive(hidden)
            self._gpu.upload(buffer, hidden)

    def _sample(self, params: SamplingParams) -> Array:
        """Samples from the step's logits. Returns each row's best logit and its sampled token, as [rows, 2].

        The tokens are written just after the engine's `best` pairs, so that one copy brings both to the host.
        """
        best = self._buffers["best"]
        num_rows = len(params.seeds)
        offset = _tokens_offset(num_rows)
        self._sampler.enqueue(self._buffers["logits"].address, params, best.address + offset * best.host.itemsize)
        words = self._download(best, offset + num_rows)
        pairs = words[: 2 * num_rows].reshape(num_rows, 2)
        pairs[:, 1] = words[offset:].view(np.int32)  # float32 holds any id below 2**24 exactly
        return pairs

    def _upload(self, name: str, values: Array) -> None:
        """Enqueues a copy of the values to the named input."""
        staged = self._buffers[name].view(*values.shape)
        staged[:] = values
        self._gpu.upload(self._buffers[name], staged)

    def _download(self, buffer: Buffer, *shape: int) -> Array:
        """Copies the start of the buffer to the host, waits for the stream, and returns a view of it in this shape."""
        staged = buffer.view(*shape)
        self._gpu.download(buffer, staged)
        self._world.waiting = self._world.layout.tp > 1  # the stream may be waiting for another rank
        self._gpu.synchronize()
        self._world.waiting = False
        return staged


def _tokens_offset(num_rows: int) -> int:
    """Returns where sampled tokens start in `best`, in 32-bit words: after `num_rows` pairs, aligned to 16 bytes."""
    return -(-2 * num_rows // 4) * 4


def _load_library(engine: EngineSpec) -> Any:
    """Returns the TensorRT module that built the engine. Raises Failed if this host has another version."""
    library = library_of(engine)
    installed = library.version()
    built = engine.versions[library.module]
    if installed != built:
        raise Failed(f"its host has {library.title} {installed}, and the engine needs {built}. Install that one.")
    return library.load()


def _open_gpu(loading: LoadContext) -> Gpu:
    """Returns this rank's GPU."""
    devices = loading.plan.launch.devices
    local_rank = loading.world.local_rank
    return Gpu(devices[local_rank] if devices else local_rank)


def _open_communicator(loading: LoadContext) -> Any:
    """Returns the NCCL communicator of this pipeline stage, or None without tensor parallelism."""
    if loading.engine.parallel.tp == 1:
        return None
    from pipeline.backends.tensorrt.communicator import Communicator

    return Communicator(loading.world, loading.shard.tp_rank)
