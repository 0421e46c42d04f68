"""Samples tokens on the device that holds the logits."""

import numpy as np
import torch

from pipeline.runtime.sampling import is_plain_greedy, sample
from pipeline.runtime.step import LogitEdits, SamplingParams


class TorchSampler:
    """Samples with Triton kernels on a GPU, and with numpy on a CPU."""

    def __init__(self, device: torch.device, max_rows: int, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._kernels = KernelSampler(device, max_rows, vocab_size) if device.type == "cuda" else None

    def sample(self, logits: torch.Tensor, params: SamplingParams) -> torch.Tensor:
        """Returns an int32 token for each row of float32 logits, without waiting for a GPU.

        The logits may be overwritten.
        """
        logits = logits[:, : self._vocab_size]
        if self._kernels:
            return self._kernels.sample(logits.contiguous(), params)
        return torch.from_numpy(sample(logits.numpy(), params))

    def warm_up(self) -> None:
        """Compiles every kernel that `sample` may launch."""
        if self._kernels:
            self._kernels.warm_up()


class KernelSampler:
    """Launches the Triton kernels: on a GPU, or on CPU tensors in Triton's interpreter."""

    def __init__(self, device: torch.device, max_rows: int, vocab_size: int) -> None:
        # Triton is imported late, since PyTorch's builds for a CPU come without it.
        from pipeline.kernels.launching import current_sm
        from pipeline.runtime.sampling_launches import ROW_WORDS, SamplingKernels, pack_table

        self._device = device
        self._vocab_size = vocab_size
        self._kernels = SamplingKernels(vocab_size, interpreted=not current_sm())
        self._pack_table = pack_table
        self._scratch = torch.empty(max_rows, self._kernels.scratch_words, dtype=torch.float32, device=device)
        self._greedy_table = torch.zeros(max_rows * ROW_WORDS, dtype=torch.int32, device=device)

    def sample(self, logits: torch.Tensor, params: SamplingParams) -> torch.Tensor:
        """Returns an int32 token for each row of contiguous logits, which it may overwrite.

        Raises ValueError unless there are at most `max_rows` rows, and parameters for each.
        """
        rows = len(logits)
        if rows > len(self._scratch) or rows != len(params.temperatures):
            raise ValueError(
                f"Got {rows} rows of logits and sampling parameters for {len(params.temperatures)}. "
                f"The two must be equal, and at most {len(self._scratch)}."
            )
        tokens = torch.empty(rows, dtype=torch.int32, device=self._device)
        table = self._greedy_table if is_plain_greedy(params) else self._upload(params)
        buffers = {"logits": logits, "table": table, "scratch": self._scratch, "tokens": tokens}
        for launch in self._kernels.needed_for(params):
            arguments = [buffers[name] for name in launch.buffers]
            launch.kernel[(*launch.programs, rows)](*arguments, **launch.constants, num_warps=launch.num_warps)
        return tokens

    def warm_up(self) -> None:
        """Compiles every kernel, by sampling one row with every option turned on."""
        zero = np.zeros(1, np.int32)
        one = np.ones(1, np.float32)
        edits = LogitEdits(biases={0: 1.0}, repetition_penalty=1.0, seen=zero[:0], penalties={}, allowed=None)
        params = SamplingParams(
            temperatures=one,
            top_ks=zero,
            top_ps=one,
            min_ps=one,
            seeds=zero.astype(np.int64),
            positions=zero,
            edits={0: edits},
        )
        self.sample(torch.zeros(1, self._vocab_size, dtype=torch.float32, device=self._device), params)

    def _upload(self, params: SamplingParams) -> torch.Tensor:
        """Returns the sampling parameters on the device, packed as the table that the kernels read."""
        table = torch.from_numpy(self._pack_table(params))
        if self._device.type == "cuda":
            # PyTorch keeps a pool of pinned buffers, and reuses one only when the copy from it has finished.
            table = table.pin_memory()
        return table.to(self._device, non_blocking=True)
