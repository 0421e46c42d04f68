"""Runs the pieces of one rank's graph in ONNX Runtime, over buffers that are allocated once."""

import math
import mmap
import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from pipeline.backends.onnxruntime.formats import CARRIED, EMBEDDING_FILE, fused_head_size
from pipeline.models.tensors import numpy_dtype
from pipeline.runtime.contiguous.step import SlotStep
from pipeline.runtime.world import World
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Array
from pipeline.spec.model import Shard

_MAX_DRAFT_CATCH_UP = 4  # the most tokens that a draft model reads between its proposals


def _lazy_zeros(*shape: int) -> Array:
    """Returns float32 zeros that take memory only where written.

    numpy's own zeros ask for huge pages, which makes nearly all of them resident.
    """
    memory = mmap.mmap(-1, 4 * math.prod(shape), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.float32).reshape(shape)


@cache
def _share_threads_and_memory(threads: int) -> None:
    """Creates one thread pool and one allocator for all the sessions of this process.

    With a pool each, the sessions' spinning threads would starve one another.
    """
    ort.set_default_logger_severity(3)
    ort.set_global_thread_pool_sizes(threads, 1)
    cpu = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    # The arena grows in doublings. Growing by each request, it would keep a block for every chunk of a long prompt.
    ort.create_and_register_allocator(cpu, ort.OrtArenaCfg({"arena_extend_strategy": 0}))


def _open_sessions(paths: list[Path], threads: int) -> list[Any]:
    """Returns an inference session for each piece of the graph."""
    _share_threads_and_memory(threads)
    options = ort.SessionOptions()
    options.use_per_session_threads = False
    options.enable_mem_pattern = False  # it keeps a plan for every shape it meets
    options.add_session_config_entry("session.use_env_allocators", "1")
    return [ort.InferenceSession(path, options, providers=["CPUExecutionProvider"]) for path in paths]


class CpuExecutor:
    """One rank's sessions and contiguous KV cache, and the forward pass over them."""

    samples = False

    def __init__(
        self,
        engine: EngineSpec,
        shard: Shard,
        folder: Path,
        world: World,
        threads: int,
        kv_cache_owner: object = None,
    ) -> None:
        """Opens the sessions and allocates the buffers. Shares the KV cache of `kv_cache_owner`, if one is given."""
        model = engine.model
        limits = engine.limits
        self.chunk = limits.chunk
        self._shard = shard
        self._world = world
        self._hidden_size = model.hidden_size
        self._rope_switch = engine.rope_switch
        self._unpadded_vocab_size = max(0, model.vocab_size - shard.vocab.start)

        rank_dir = folder / f"rank{shard.rank}"
        self._sessions = _open_sessions(sorted(rank_dir.glob("piece*.onnx")), threads)
        if shard.first_stage:
            self._embedding_fd = os.open(rank_dir / EMBEDDING_FILE, os.O_RDONLY)
            self._embedding_dtype = numpy_dtype(engine.checkpoint.dtype)

        self._kv_cache: Array
        if isinstance(kv_cache_owner, CpuExecutor):
            self._kv_cache = kv_cache_owner._kv_cache
        else:
            slot_shape = (len(shard.kv_heads), limits.max_seq_len, fused_head_size(engine))
            self._kv_cache = _lazy_zeros(len(shard.layers), 2, limits.slots, *slot_shape)

        max_tokens = max(limits.chunk, limits.slots)
        self._hidden = _lazy_zeros(2, max_tokens * model.hidden_size)  # each piece reads one and writes the other
        self._carried = _lazy_zeros(len(CARRIED), max_tokens * model.hidden_size)
        self._logits = _lazy_zeros(max(limits.num_logits, limits.slots) * len(shard.vocab))
        self._positions, self._rotary_rows, self._logit_positions = np.zeros((3, max_tokens), np.int64)
        self._last_positions = np.zeros(limits.slots, np.int32)
        self._total_length = np.zeros((), np.int32)
        self._decode_bindings: dict[tuple[int, int, int], _StepBindings] = {}

    def forward(self, step: SlotStep) -> Array | None:
        """Runs a step. Returns this rank's logits, which the next step overwrites, or None before the last stage.

        A greedy step returns only a pair for each row of logits: the best logit, and its index.
        """
        for source, target, start, stop in step.copies:
            for layer in self._kv_cache.reshape(-1, *self._kv_cache.shape[2:]):
                layer[target, :, start:stop] = layer[source, :, start:stop]

        bindings = self._bindings_for(step)
        views = bindings.views
        num_tokens = len(step.tokens[0])
        views["position_ids"][:] = np.add.outer(step.num_cached_tokens, np.arange(num_tokens))
        if self._rope_switch:
            views["rotary_rows"][:] = step.rotary_rows(self._rope_switch)
        views["last_positions"][:] = views["position_ids"][:, -1]
        views["total_length"][()] = max(step.num_cached_tokens) + num_tokens
        views["logit_positions"][:] = range(num_tokens - step.num_logits, num_tokens)

        if self._shard.first_stage:
            self._embed(step.tokens, bindings.hidden[0])
        else:
            self._world.receive(bindings.hidden[0])
        for run, binding, partial_sum in bindings.runs:
            run(binding)
            if partial_sum is not None:
                self._world.all_reduce(partial_sum)

        if not self._shard.last_stage:
            self._world.send_next(bindings.hidden[len(self._sessions) % 2])
            return None
        return self._best_logits(views["logits"]) if step.greedy else views["logits"]

    def device_memory(self) -> None:
        """Returns None, since there is no GPU."""
        return

    def _embed(self, token_ids: list[list[int]], hidden: Array) -> None:
        """Fills `hidden` with the tokens' rows of the embedding, read from its file."""
        row_bytes = self._hidden_size * self._embedding_dtype.itemsize
        rows = [os.pread(self._embedding_fd, row_bytes, token_id * row_bytes) for ids in token_ids for token_id in ids]
        hidden[:] = np.frombuffer(b"".join(rows), self._embedding_dtype).reshape(hidden.shape)

    def _best_logits(self, logits: Array) -> Array:
        """Returns each row's largest logit and its index, as [rows, num_logits, 2]. Masks the padding in place."""
        logits[..., self._unpadded_vocab_size :] = -np.inf
        best = []
        for row in logits.reshape(-1, logits.shape[-1]):
            index = row.argmax()
            best.append((row[index], index))
        return np.array(best, np.float32).reshape(*logits.shape[:2], 2)

    def _bindings_for(self, step: SlotStep) -> "_StepBindings":
        """Returns the step's bindings. Those of decode steps, speculative or not, come in few shapes and are cached."""
        num_rows = len(step.tokens)
        num_tokens = len(step.tokens[0])
        is_decode = num_tokens == step.num_logits or (step.draft and num_tokens <= _MAX_DRAFT_CATCH_UP)
        if step.first_slot or not is_decode:
            return self._bind(num_rows, num_tokens, step.first_slot, step.num_logits)
        shape = (num_rows, num_tokens, step.num_logits)
        if shape not in self._decode_bindings:
            self._decode_bindings[shape] = self._bind(num_rows, num_tokens, first_slot=0, num_logits=step.num_logits)
        return self._decode_bindings[shape]

    def _bind(self, num_rows: int, num_tokens: int, first_slot: int, num_logits: int) -> "_StepBindings":
        """Returns new bindings of every session to the buffers, for a step of this shape."""
        views = {
            "position_ids": _leading_view(self._positions, num_rows, num_tokens),
            "rotary_rows": _leading_view(self._rotary_rows, num_rows, num_tokens),
            "last_positions": self._last_positions[:num_rows],
            "total_length": self._total_length,
            "logit_positions": self._logit_positions[:num_logits],
            "logits": _leading_view(self._logits, num_rows, num_logits, len(self._shard.vocab)),
        }
        hidden_shape = (num_rows, num_tokens, self._hidden_size)
        for name, buffer in zip(CARRIED, self._carried, strict=True):
            views[name] = _leading_view(buffer, *hidden_shape)
        for layer, keys_and_values in enumerate(self._kv_cache[:, :, first_slot : first_slot + num_rows]):
            for kind, slots in zip(("key", "value"), keys_and_values, strict=True):
                views[f"past_{kind}_{layer}"] = views[f"present_{kind}_{layer}"] = slots  # updated in place
        hidden = [_leading_view(buffer, *hidden_shape) for buffer in self._hidden]
        return _StepBindings(self._sessions, views, hidden)


def _leading_view(flat: Array, *shape: int) -> Array:
    """Returns the start of a flat buffer, viewed in this shape."""
    return flat[: math.prod(shape)].reshape(shape)


class _StepBindings:
    """Every session's inputs and outputs, bound to addresses for one shape of step."""

    def __init__(self, sessions: list[Any], views: dict[str, Array], hidden: list[Array]) -> None:
        self.views = views
        self.hidden = hidden
        # For each session: the function that runs it, its binding, and the output to all-reduce afterwards.
        self.runs: list[tuple[Any, Any, Array | None]] = []
        for index, session in enumerate(sessions):
            binding = session.io_binding()
            hidden_in = hidden[index % 2]
            hidden_out = hidden[1 - index % 2]
            # A name that has no view is the hidden state, on its way from one piece or stage to the next.
            for value in session.get_inputs():
                _bind_view(binding.bind_input, value.name, views.get(value.name, hidden_in))
            for value in session.get_outputs():
                _bind_view(binding.bind_output, value.name, views.get(value.name, hidden_out))
            partial_sum = hidden_out if index < len(sessions) - 1 else None
            self.runs.append((session.run_with_iobinding, binding, partial_sum))


def _bind_view(bind: Any, name: str, view: Array) -> None:
    """Binds an input or output to the view's memory, using `bind_input` or `bind_output`."""
    if not view.flags.c_contiguous:
        raise ValueError(f"{name} is bound by address, so it must be contiguous")
    bind(name, "cpu", 0, view.dtype.type, view.shape, view.ctypes.data)
