"""Runs one rank's pieces over buffers that are allocated once."""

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

_FEW = 4  # tokens that a draft reads between its guesses


def _untouched(*shape: int) -> Array:
    """Zeros that take memory only where written. numpy asks for huge pages, which makes nearly all resident."""
    memory = mmap.mmap(-1, 4 * math.prod(shape), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.float32).reshape(shape)


@cache
def _share_threads_and_memory(threads: int) -> None:
    """Once in a process. With a pool each, the sessions' spinning threads would starve one another."""
    ort.set_default_logger_severity(3)
    ort.set_global_thread_pool_sizes(threads, 1)
    cpu = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    # It grows in doublings. Growing by each request, it would keep a block for every chunk of a long prompt.
    ort.create_and_register_allocator(cpu, ort.OrtArenaCfg({"arena_extend_strategy": 0}))


def _open_pieces(paths: list[Path], threads: int) -> list[Any]:
    _share_threads_and_memory(threads)
    options = ort.SessionOptions()
    options.use_per_session_threads = False
    options.enable_mem_pattern = False  # it keeps a plan for every shape it meets
    options.add_session_config_entry("session.use_env_allocators", "1")
    return [ort.InferenceSession(path, options, providers=["CPUExecutionProvider"]) for path in paths]


class CpuExecutor:
    samples = False

    def __init__(
        self, engine: EngineSpec, shard: Shard, folder: Path, world: World, threads: int, sharing: object = None
    ) -> None:
        model, limits, self.chunk = engine.model, engine.limits, engine.limits.chunk
        self._shard, self._world, self._hidden_size = shard, world, model.hidden_size
        self._real_tokens = max(0, model.vocab_size - shard.vocab.start)  # the rest of its vocabulary is padding
        folder /= f"rank{shard.rank}"
        self._pieces = _open_pieces(sorted(folder.glob("piece*.onnx")), threads)
        if shard.first_stage:
            self._embedding, self._stored = (
                os.open(folder / EMBEDDING_FILE, os.O_RDONLY),
                numpy_dtype(engine.checkpoint.dtype),
            )

        most = max(limits.chunk, limits.slots)
        slot = (len(shard.kv_heads), limits.max_seq_len, fused_head_size(engine))
        shape = (len(shard.layers), 2, limits.slots, *slot)
        self._cache: Array = sharing._cache if isinstance(sharing, CpuExecutor) else _untouched(*shape)
        self._hidden = _untouched(2, most * model.hidden_size)  # each piece reads one and writes the other
        self._carried = _untouched(len(CARRIED), most * model.hidden_size)
        self._logits = _untouched(max(limits.num_logits, limits.slots) * len(shard.vocab))
        self._positions, self._rotary_rows, self._picked = np.zeros((3, most), np.int64)
        self._rope_switch = engine.rope_switch
        self._last_positions = np.zeros(limits.slots, np.int32)
        self._total_length = np.zeros((), np.int32)
        self._decode_bindings: dict[tuple[int, int, int], _Bound] = {}

    def forward(self, step: SlotStep) -> Array | None:
        for source, target, start, stop in step.copies:
            for layer in self._cache.reshape(-1, *self._cache.shape[2:]):
                layer[target, :, start:stop] = layer[source, :, start:stop]
        bound = self._bound(step)
        views, tokens = bound.views, len(step.tokens[0])
        views["position_ids"][:] = np.add.outer(step.num_cached_tokens, np.arange(tokens))
        if self._rope_switch:
            views["rotary_rows"][:] = step.rotary_rows(self._rope_switch)
        views["last_positions"][:] = views["position_ids"][:, -1]
        views["total_length"][()] = max(step.num_cached_tokens) + tokens
        views["logit_positions"][:] = range(tokens - step.num_logits, tokens)

        if self._shard.first_stage:
            self._embed(step.tokens, bound.hidden[0])
        else:
            self._world.receive(bound.hidden[0])
        for run, binding, partial in bound.runs:
            run(binding)
            if partial is not None:
                self._world.all_reduce(partial)
        if self._shard.last_stage:
            return self._best(views["logits"]) if step.greedy else views["logits"]
        self._world.send_next(bound.hidden[len(self._pieces) % 2])
        return None

    def device_memory(self) -> None:
        return None

    def _embed(self, tokens: list[list[int]], hidden: Array) -> None:
        width = self._hidden_size * self._stored.itemsize
        rows = b"".join([os.pread(self._embedding, width, token * width) for row in tokens for token in row])
        hidden[:] = np.frombuffer(rows, self._stored).reshape(hidden.shape)

    def _best(self, logits: Array) -> Array:
        logits[..., self._real_tokens :] = -np.inf
        best = [(row[index := row.argmax()], index) for row in logits.reshape(-1, logits.shape[-1])]
        return np.array(best, np.float32).reshape(*logits.shape[:2], 2)

    def _bound(self, step: SlotStep) -> "_Bound":
        """Decode steps, with or without guesses, come in few shapes, so each of those is bound only once."""
        shape = rows, tokens, picked = len(step.tokens), len(step.tokens[0]), step.num_logits
        if step.first_slot or (tokens != picked and not (step.draft and tokens <= _FEW)):
            return self._bind(rows, tokens, step.first_slot, picked)
        if shape not in self._decode_bindings:
            self._decode_bindings[shape] = self._bind(rows, tokens, 0, picked)
        return self._decode_bindings[shape]

    def _bind(self, rows: int, tokens: int, first_slot: int, picked: int) -> "_Bound":
        views = {
            "position_ids": _front(self._positions, rows, tokens),
            "rotary_rows": _front(self._rotary_rows, rows, tokens),
            "last_positions": self._last_positions[:rows],
            "total_length": self._total_length,
            "logit_positions": self._picked[:picked],
            "logits": _front(self._logits, rows, picked, len(self._shard.vocab)),
        }
        for name, flat in zip(CARRIED, self._carried, strict=True):
            views[name] = _front(flat, rows, tokens, self._hidden_size)
        for layer, pair in enumerate(self._cache[:, :, first_slot : first_slot + rows]):
            for kind, stored in zip(("key", "value"), pair, strict=True):
                views[f"past_{kind}_{layer}"] = views[f"present_{kind}_{layer}"] = stored  # updated in place
        return _Bound(self._pieces, views, [_front(flat, rows, tokens, self._hidden_size) for flat in self._hidden])


def _front(flat: Array, *shape: int) -> Array:
    return flat[: math.prod(shape)].reshape(shape)


class _Bound:
    """Every piece's inputs and outputs, tied to addresses for one shape of step."""

    def __init__(self, pieces: list[Any], views: dict[str, Array], hidden: list[Array]) -> None:
        self.views, self.hidden = views, hidden
        self.runs: list[tuple[Any, Any, Array | None]] = []
        for index, piece in enumerate(pieces):
            binding, reads, writes = piece.io_binding(), hidden[index % 2], hidden[1 - index % 2]
            # A name that has no view is the hidden state, on its way from one piece or stage to the next.
            for value in piece.get_inputs():
                _attach(binding.bind_input, value.name, views.get(value.name, reads))
            for value in piece.get_outputs():
                _attach(binding.bind_output, value.name, views.get(value.name, writes))
            self.runs.append((piece.run_with_iobinding, binding, writes if index < len(pieces) - 1 else None))


def _attach(bind: Any, name: str, view: Array) -> None:
    if not view.flags.c_contiguous:
        raise ValueError(f"{name} is bound by address, so it must be contiguous")
    bind(name, "cpu", 0, view.dtype.type, view.shape, view.ctypes.data)
