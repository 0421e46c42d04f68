"""How large a step can be. The executor's buffers and the memory forecast both follow these sizes."""

from typing import NamedTuple, Self

from pipeline.spec.artifacts import PREFILL_CHUNK, Limits

BLOCK_SIZE = 16  # tokens in a block of the KV cache
MAX_GRAPH_TOKENS = 512  # a larger step keeps the GPU busy for longer than Python takes to launch its kernels
_MIN_GPU_TOKENS = 2048  # a step this long lets the matmuls reach their full rate
_MAX_GPU_TOKENS = 8192  # a longer step would stall the decoding sequences for no gain


class StepSizes(NamedTuple):
    """The most that one forward step holds."""

    tokens: int
    logit_rows: int
    returned_rows: int  # the rows of logits that are copied to the host

    @classmethod
    def of(cls, limits: Limits, *, on_gpu: bool) -> Self:
        """Returns sizes that let every sequence decode in one step, with room for prompts beside them."""
        tokens = PREFILL_CHUNK
        if on_gpu:
            tokens = min(max(_MIN_GPU_TOKENS, 4 * limits.slots), _MAX_GPU_TOKENS)
        tokens = max(tokens, 2 * limits.slots)
        logit_rows = limits.slots + limits.num_logits
        return cls(tokens, logit_rows, returned_rows=logit_rows)
