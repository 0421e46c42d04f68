"""Small steps, recorded once as CUDA graphs. Python would take longer to launch their kernels than they take to run."""

from bisect import bisect_left
from collections.abc import Callable

import torch

from pipeline.backends.torch.batch import BatchShape
from pipeline.backends.torch.sizes import MAX_GRAPH_TOKENS

# The token counts that steps are padded to.
_DECODE_TOKENS = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, MAX_GRAPH_TOKENS + 1, 32))
_MIXED_TOKENS = (32, 64, 96, *range(128, MAX_GRAPH_TOKENS + 1, 64))


class CudaGraphs:
    """A graph for each padded batch shape: some that only decode, and some that mix prefill with decode."""

    def __init__(self, max_decode_tokens: int, max_tokens: int, max_prefill_tiles: Callable[[int], int]) -> None:
        self._decode_shapes = [BatchShape(size, size, 0) for size in _padded_sizes(_DECODE_TOKENS, max_decode_tokens)]
        self._mixed_shapes = [
            BatchShape(size, min(size, max_decode_tokens), max_prefill_tiles(size))
            for size in _padded_sizes(_MIXED_TOKENS, max_tokens)
        ]
        self._graphs: dict[BatchShape, torch.cuda.CUDAGraph] = {}

    def capture(self, prepare: Callable[[BatchShape], None], forward: Callable[[], None]) -> None:
        """Records a graph of `forward` for every shape, after calling `prepare` with that shape.

        The largest goes first, so that the others can reuse its memory.
        """
        pool = torch.cuda.graph_pool_handle()
        for shape in sorted(self._decode_shapes + self._mixed_shapes, reverse=True):
            prepare(shape)
            forward()  # compiles and loads its kernels, which a capture cannot
            graph = torch.cuda.CUDAGraph()
            # Not torch.cuda.graph, which collects garbage each time. NCCL's threads would spoil a global capture.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            forward()
            graph.capture_end()
            self._graphs[shape] = graph

    def find(self, needed: BatchShape) -> tuple[BatchShape, torch.cuda.CUDAGraph | None]:
        """Returns the smallest captured shape that fits a step, with its graph, or else `needed` and None."""
        shapes = self._mixed_shapes if needed.prefill_tiles else self._decode_shapes
        for shape in shapes:
            if shape.tokens >= needed.tokens and shape.decode_tiles >= needed.decode_tiles and shape in self._graphs:
                return shape, self._graphs[shape]
        return needed, None


def _padded_sizes(sizes: tuple[int, ...], max_tokens: int) -> list[int]:
    """Returns the sizes that steps of at most `max_tokens` are padded to, with the last capped at `max_tokens`."""
    num_needed = bisect_left(sizes, max_tokens) + 1
    return [min(size, max_tokens) for size in sizes[:num_needed]]
