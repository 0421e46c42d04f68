"""Runs one rank's share of each step. On a GPU, nothing here waits for the device until a step's output is read."""

import math
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from pipeline.backends.torch.batch import NO_TOKENS, BatchBuilder, BatchShape
from pipeline.backends.torch.collectives import Collectives
from pipeline.backends.torch.gpu import TorchGpu, open_gpu
from pipeline.backends.torch.graphs import CudaGraphs
from pipeline.backends.torch.ops import TorchOps
from pipeline.backends.torch.sampling import TorchSampler
from pipeline.backends.torch.sizes import BLOCK_SIZE, StepSizes
from pipeline.backends.torch.weights import load_weights
from pipeline.config import settings_of
from pipeline.graph.decoder import Decoder
from pipeline.runtime.engine_core import LoadContext
from pipeline.runtime.step import BlockCopy, PagedStep, StepOutput

_MAX_STEPS_IN_FLIGHT = 2


class TorchExecutor:
    """One rank's weights and paged KV cache, and the forward pass over them."""

    block_size = BLOCK_SIZE

    def __init__(self, loading: LoadContext) -> None:
        """Loads the weights and allocates the buffers. A draft model shares its target's KV cache and collectives."""
        plan = loading.plan
        engine = loading.engine
        shard = loading.shard
        model = engine.model
        limits = engine.limits
        self._shard = shard
        self._gpu = _open_gpu(loading)
        device = self._gpu.device if self._gpu else torch.device("cpu")
        dtype = getattr(torch, engine.checkpoint.dtype)
        torch.set_num_threads(plan.launch.threads)

        sizes = StepSizes.of(limits, on_gpu=bool(self._gpu))
        self.max_step_tokens, self.max_logit_rows, self.max_returned_rows = sizes
        self.overlaps_steps = bool(self._gpu) and engine.parallel.pp == 1

        target = loading.kv_cache_owner if isinstance(loading.kv_cache_owner, TorchExecutor) else None
        self.num_blocks: int = target.num_blocks if target else math.ceil(loading.kv_cache_tokens / BLOCK_SIZE)
        self._collectives: Collectives = target._collectives if target else Collectives(loading, device)
        self._weights = load_weights(engine, shard, loading.folder, device)
        cache_shape = (len(shard.layers), 2, self.num_blocks, len(shard.kv_heads), BLOCK_SIZE, model.head_size)
        # Left unwritten, since attention reads no position that a step has not stored.
        self._kv_cache: Tensor = target._kv_cache if target else torch.empty(cache_shape, dtype=dtype, device=device)

        self._hidden = torch.zeros((self.max_step_tokens, model.hidden_size), dtype=dtype, device=device)
        self._ops = _ops_type(device)(engine, shard, self._weights, self._kv_cache, self._collectives)
        self._decoder = Decoder(self._ops, engine, shard)
        self._sampler = TorchSampler(device, self.max_logit_rows, model.vocab_size)
        self._last_sampled: Tensor | None = None
        self._in_flight: deque[torch.cuda.Event] = deque()

        max_table_entries = limits.slots * (limits.max_seq_len // BLOCK_SIZE + 1)
        self._batch_builder = BatchBuilder(
            device, self.max_step_tokens, max_table_entries, self._ops.tile_tokens, engine.rope_switch
        )
        max_draft_tokens = plan.speculation.max_guesses if plan.speculation else 0
        max_decode_tokens = min(limits.slots * (1 + max_draft_tokens), self.max_step_tokens)
        self._graphs = CudaGraphs(max_decode_tokens, self.max_step_tokens, self._batch_builder.max_prefill_tiles)
        self._uses_graphs = settings_of(plan).backend.cuda_graphs

    def warm_up(self) -> None:
        """Compiles every kernel and captures the CUDA graphs. Does nothing on a CPU."""
        if not self._gpu:
            return
        self._weights.warm_up(self.max_step_tokens)
        self._sampler.warm_up()
        # Between them, these launch every variant of the attention kernels.
        largest = BatchShape(tokens=self.max_step_tokens, decode_tiles=self.max_step_tokens, prefill_tiles=1)
        smallest = BatchShape(tokens=1, decode_tiles=1, prefill_tiles=0)
        for shape in (largest, smallest):
            self._upload_padding(shape)
            self._forward()
        if self._shard.last_stage:
            self._warm_up_head()
        if self._uses_graphs:
            self._graphs.capture(self._upload_padding, self._forward)
        with self._collectives.waiting():
            self._gpu.measure_overhead()

    def launch(self, step: PagedStep) -> Callable[[], StepOutput] | None:
        """Starts a step. Returns a function that waits for its output, or None before the last pipeline stage."""
        if len(self._in_flight) == _MAX_STEPS_IN_FLIGHT:  # a rank that reads no output must not run ahead of its GPU
            self._wait(self._in_flight.popleft())
        self._copy_blocks(step.copies)
        host = self._batch_builder.prepare(step)
        shape, graph = self._graphs.find(host.shape)
        batch = self._batch_builder.upload(host, shape)
        self._ops.batch = batch
        hidden = self._hidden[: len(step.token_ids)]

        if not self._shard.first_stage:
            self._collectives.receive(hidden)
        elif step.token_ids.min() < 0:
            self._fill_in_sampled_tokens(batch.token_ids)
        if graph:
            graph.replay()
        else:
            self._forward()
        if not self._shard.last_stage:
            self._collectives.send_next(hidden)
            return None
        return self._sample(step, hidden)

    def device_memory(self) -> int | None:
        """Returns the most bytes that this rank has held on its GPU, or None on a CPU."""
        return self._gpu.peak_memory() if self._gpu else None

    def _forward(self) -> None:
        """Runs this rank's layers into `_hidden`, which also holds the input on a later pipeline stage."""
        hidden = self._hidden[: len(self._ops.batch.token_ids)]
        x = self._decoder.embed() if self._shard.first_stage else hidden
        hidden.copy_(self._decoder.layers(x))

    def _sample(self, step: PagedStep, hidden: Tensor) -> Callable[[], StepOutput]:
        """Starts computing logits and sampling. Returns a function that waits for them to reach the host."""
        returned_logits = torch.empty((0, 0))
        sampled = torch.empty(0, dtype=torch.int32)
        num_sampled = len(step.sampling.temperatures)
        if len(step.logit_indices):
            logits = self._decoder.logits(hidden)
            if len(step.returned_rows):
                returned_logits = logits.index_select(0, self._ops.batch.returned_rows).to("cpu", non_blocking=True)
            if num_sampled:
                self._last_sampled = self._sampler.sample(logits[:num_sampled], step.sampling)
                sampled = self._last_sampled.to("cpu", non_blocking=True)
        output = StepOutput(sampled.numpy(), returned_logits.numpy())
        if not self._gpu:
            return lambda: output

        done = torch.cuda.Event()
        done.record()
        self._in_flight.append(done)

        def wait_for_output() -> StepOutput:
            self._wait(done)
            return output

        return wait_for_output

    def _wait(self, event: torch.cuda.Event) -> None:
        """Blocks until the GPU has reached the event."""
        with self._collectives.waiting():
            event.synchronize()

    def _upload_padding(self, shape: BatchShape) -> None:
        """Makes the current batch one of this shape that holds only padding."""
        self._ops.batch = self._batch_builder.upload(NO_TOKENS, shape)

    def _warm_up_head(self) -> None:
        """Loads the LM head's kernels, and reserves memory for the most logits, so that no request lacks it."""
        for rows in (self.max_logit_rows, 1):
            first_token = torch.zeros(rows, dtype=torch.int32, device=self._hidden.device)
            self._ops.batch = self._ops.batch._replace(logit_indices=first_token)
            self._decoder.logits(self._hidden)

    def _fill_in_sampled_tokens(self, token_ids: Tensor) -> None:
        """Replaces each id of -1 - i, in place, with the token that the previous step sampled from its row i."""
        assert self._last_sampled is not None
        sampled = self._last_sampled.index_select(0, (~token_ids).clamp_(min=0))
        torch.where(token_ids < 0, sampled, token_ids, out=token_ids)

    def _copy_blocks(self, copies: tuple[BlockCopy, ...]) -> None:
        """Copies ranges of tokens from one block of the KV cache to another, in every layer."""
        for source, target, start, stop in copies:
            self._kv_cache[:, :, target, :, start:stop] = self._kv_cache[:, :, source, :, start:stop]


def _open_gpu(loading: LoadContext) -> TorchGpu | None:
    """Returns this rank's GPU, or None for a plan that runs on the CPU."""
    if not loading.plan.device.is_gpu:
        return None
    devices = loading.plan.launch.devices
    local_rank = loading.world.local_rank
    return open_gpu(devices[local_rank] if devices else local_rank)


def _ops_type(device: torch.device) -> type[TorchOps]:
    """Returns the class that implements the decoder's operations on the device."""
    if device.type == "cpu":
        return TorchOps
    from pipeline.backends.torch.cuda_ops import CudaOps  # a CPU build of PyTorch brings no Triton

    return CudaOps
