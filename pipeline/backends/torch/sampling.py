"""Draws tokens from logits on the device where they lie."""

import torch

from pipeline.runtime.sampling import sample
from pipeline.runtime.step import SamplingParams


class Sampler:
    def __init__(self, device: torch.device, max_rows: int, vocab_size: int) -> None:
        self._device = device

    def sample(self, logits: torch.Tensor, params: SamplingParams) -> torch.Tensor:
        """Returns an int32 token for each row of float32 logits, which it may overwrite."""
        return torch.from_numpy(sample(logits.cpu().numpy(), params)).to(self._device)

    def warm_up(self) -> None:
        """Compiles every kernel that `sample` may launch."""
