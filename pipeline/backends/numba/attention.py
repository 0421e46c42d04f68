"""One rank's paged KV cache, and the recording of attention over that cache."""

import math
from functools import cached_property

import numpy as np

from pipeline.backends.numba import arguments
from pipeline.backends.numba.activations import Activations, RowSet, rows_of
from pipeline.backends.numba.allocation import lazy_zeros
from pipeline.backends.numba.arguments import QueryTile, Rows, TokenInfo
from pipeline.backends.numba.formats import PanelFormat
from pipeline.backends.numba.machine_code import product_function
from pipeline.backends.numba.program import KernelProgram
from pipeline.backends.numba.sizes import BLOCK_SIZE, KEYS_PER_CHUNK, MAX_SERIAL_ROWS, PANEL_WIDTH, AttentionSizes
from pipeline.graph.positions import alibi_slopes, engine_rotary_tables
from pipeline.runtime.step import BlockCopy, PagedStep
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Array
from pipeline.spec.model import Attention, Shard

_MIN_TASKS_PER_WORKER = 8  # with fewer, the threads would finish far apart
_NO_ROTARY = (Rows(None, 0, 0), Rows(None, 0, 0))


class KvBlocks:
    """The keys and values, as float32 [blocks, layers, KV heads, floats]. Only the blocks in use take memory."""

    def __init__(self, sizes: AttentionSizes, num_blocks: int, num_layers: int) -> None:
        self.array = lazy_zeros(num_blocks, num_layers, sizes.num_kv_heads, sizes.head_block_size, huge_pages=True)
        keys, values = np.split(self.array, [sizes.head_size * BLOCK_SIZE], axis=3)
        self._keys = keys.reshape(*keys.shape[:3], -1, BLOCK_SIZE)
        self._values = values.reshape(*values.shape[:3], -1, BLOCK_SIZE, PANEL_WIDTH)

    def copy(self, copies: tuple[BlockCopy, ...]) -> None:
        """Copies ranges of tokens from one block to another, in every layer."""
        for source, target, start, stop in copies:
            self._keys[target, ..., start:stop] = self._keys[source, ..., start:stop]
            self._values[target, ..., start:stop, :] = self._values[source, ..., start:stop, :]


class PagedAttention:
    """Records each layer's attention in a program, and holds the buffers that the layers share."""

    def __init__(
        self,
        engine: EngineSpec,
        shard: Shard,
        cache: KvBlocks,
        tokens: RowSet,
        program: KernelProgram,
        num_threads: int,
    ) -> None:
        model = engine.model
        limits = engine.limits
        sizes = AttentionSizes.of(engine, shard)
        self._model = model
        self._sizes = sizes
        self._cache = cache
        self._tokens = tokens
        self._program = program

        table_width = math.ceil(limits.max_seq_len / BLOCK_SIZE)
        self._unrecorded_plan = arguments.PlanAttentionArgs(
            num_seqs=np.zeros(1, np.int64),
            query_starts=np.zeros(tokens.capacity + 1, np.int64),
            seq_lens=np.zeros(tokens.capacity, np.int64),
            long_rope=np.zeros(tokens.capacity, np.int64),
            block_tables=np.zeros((limits.slots, table_width), np.int64),
            table_width=table_width,
            rope_switch=engine.rope_switch or 0,
            tile_tokens=sizes.tile_tokens,
            min_tiles=math.ceil(_MIN_TASKS_PER_WORKER * (num_threads - 1) / sizes.num_kv_heads),
            max_partials=sizes.max_partials,
            tokens=np.zeros((tokens.capacity, len(TokenInfo._fields)), np.int64),
            tiles=np.zeros((sizes.max_partials, len(QueryTile._fields)), np.int64),
            num_tiles=np.zeros(1, np.int64),
        )
        self._queries = lazy_zeros(sizes.num_kv_heads, tokens.capacity * sizes.group_size * sizes.head_size)
        self._partials = lazy_zeros(sizes.max_partials * len(shard.heads), sizes.partial_size)
        self._scratch = lazy_zeros(
            num_threads, sizes.tile_tokens * sizes.group_size * (KEYS_PER_CHUNK + sizes.partial_size)
        )
        self._zeros = lazy_zeros(PANEL_WIDTH)

        ropes = filter(None, set(model.ropes or [model.rope]))
        self._rotary = {rope: tuple(map(rows_of, engine_rotary_tables(engine, rope))) for rope in ropes}
        self._slopes = np.zeros(len(shard.heads), np.float32)
        if model.positions == "alibi":
            self._slopes = alibi_slopes(model.num_heads)[shard.heads.start : shard.heads.stop]
        self._max_seq_len = limits.max_seq_len

    @cached_property
    def _plan(self) -> arguments.PlanAttentionArgs:
        """Returns the step's plan, having recorded its kernel before the first that needs it."""
        self._program.add_kernel(self._unrecorded_plan)
        return self._unrecorded_plan

    def token_positions(self) -> Array:
        """Returns an array that will hold each token's position, from this point of the program on."""
        positions: Array = self._plan.tokens[:, TokenInfo._fields.index("position")]
        return positions

    def set_step(self, step: PagedStep) -> None:
        """Copies a step's sequences to where the kernels read them. Raises IndexError if they do not fit."""
        # The kernels check no index. numpy checks the sizes of the arrays as they are copied.
        if step.seq_lens.max() > self._max_seq_len:
            raise IndexError(f"a step has a sequence of more than the engine's {self._max_seq_len} tokens")
        if step.block_tables.min() < 0 or step.block_tables.max() >= len(self._cache.array):
            raise IndexError(f"a step names a block that is not among the KV cache's {len(self._cache.array)}")

        plan = self._plan
        num_seqs = len(step.seq_lens)
        block_tables = step.block_tables[:, : plan.table_width]
        plan.num_seqs[0] = num_seqs
        plan.query_starts[: num_seqs + 1] = step.query_starts
        plan.seq_lens[:num_seqs] = step.seq_lens
        plan.long_rope[:num_seqs] = step.long_rope
        plan.block_tables[:num_seqs, : block_tables.shape[1]] = block_tables

    def record(
        self, qkv: tuple[Rows, Rows, Rows], out: Activations, layer: int, how: Attention, sinks: Array | None
    ) -> None:
        """Records the attention of this rank's layer, which also applies positions and appends to the KV cache."""
        sizes = self._sizes
        plan = self._plan
        cache = self._cache.array
        buffers = arguments.AttentionBuffers(
            head_size=sizes.head_size,
            value_size=sizes.value_size,
            num_kv_heads=sizes.num_kv_heads,
            group_size=sizes.group_size,
            tokens=plan.tokens,
            kv_cache=rows_of(cache[:, layer, 0]),
            queries=rows_of(self._queries),
            partials=rows_of(self._partials),
            scratch=rows_of(self._scratch),
        )
        cos, sin = self._rotary[how.rope] if how.rope else _NO_ROTARY
        store_kv = arguments.StoreKvArgs(buffers, *qkv, cos, sin, bool(how.rope and how.rope.interleaved))
        attend = arguments.AttendArgs(
            buffers=buffers,
            tiles=plan.tiles,
            num_tiles=plan.num_tiles,
            block_tables=plan.block_tables,
            product=product_function(PanelFormat("float32")).address,
            zeros=self._zeros,
            scale=how.scale,
            cap=self._model.score_cap or 0,
            window=how.window or self._max_seq_len,
            slopes=self._slopes,
        )
        merge = arguments.MergePartialsArgs(buffers, out.rows, sinks, sinks is not None)
        self._program.add_kernel(store_kv, self._tokens.num_rows)
        self._program.add_kernel(attend, plan.num_tiles, tasks_per_item=sizes.num_kv_heads)
        self._program.add_kernel(merge, self._tokens.num_rows, max_serial_tasks=MAX_SERIAL_ROWS)
