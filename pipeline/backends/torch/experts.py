"""A layer's mixture of experts. It never waits for the device, so a CUDA graph can hold it."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import torch

from pipeline.backends.torch.linear import DeviceWeight, fused_matmul, has_kernels, plain_matmul, token_bucket
from pipeline.spec.model import Experts


@dataclass(frozen=True)
class MoeLayer:
    how: Experts
    router: torch.Tensor  # float32, since a small error in a score would choose another expert
    router_bias: torch.Tensor | None
    fc: DeviceWeight  # of every expert, one below the other. The second half of each is the one that is activated
    fc_bias: torch.Tensor | None
    proj: DeviceWeight
    proj_bias: torch.Tensor | None
    dtype: torch.dtype

    @property
    def signature(self) -> Hashable:
        """Mixtures with the same one launch the same kernels."""
        return self.fc.signature, self.proj.signature

    @property
    def width(self) -> int:
        return len(self.fc.words) // (2 * self.how.count)

    def new_input(self, tokens: int) -> torch.Tensor:
        return self.router.new_zeros(tokens, self.router.shape[1], dtype=self.dtype)

    def compile(self, bucket: int) -> None:
        """Launches the kernels for so many tokens, without the router, which takes cuBLAS."""
        self._through_chosen(self.new_input(1), self.router.new_zeros(1, self.how.count), bucket)

    def __call__(self, x: torch.Tensor, bucket: int | None = None) -> torch.Tensor:
        """Returns the weighted sum of each token's experts. A `bucket` picks the kernels for more tokens."""
        scores = torch.nn.functional.linear(x.float(), self.router, self.router_bias)
        if has_kernels(x):
            return self._through_chosen(x, scores, bucket or token_bucket(len(x)))
        return self._through_all(x, scores)

    def _through_chosen(self, x: torch.Tensor, scores: torch.Tensor, bucket: int) -> torch.Tensor:
        from pipeline.kernels.experts import combine_expert_outputs, route, swiglu
        from pipeline.kernels.matmul import Routing

        how, (tokens, hidden) = self.how, x.shape
        experts = x.new_empty(tokens, how.chosen, dtype=torch.int32)
        shares = scores.new_empty(tokens, how.chosen)
        routing = Routing(experts.new_empty(how.count, tokens), experts.new_empty(how.count))
        route(scores, how, experts, shares, routing)

        # A tile has room for an expert that is twice as popular as the average.
        each = token_bucket(math.ceil(2 * bucket * how.chosen / how.count))
        both = x.new_empty(tokens * how.chosen, 2 * self.width)
        fused_matmul(self.fc.gather(x), self.fc, self.fc_bias, both, each, routing)
        activated = x.new_empty(len(both), self.width)
        swiglu(both, how, activated)
        outputs = x.new_empty(len(both), hidden)
        fused_matmul(self.proj.gather(activated), self.proj, self.proj_bias, outputs, each, routing)
        out = x.new_empty(tokens, hidden)
        combine_expert_outputs(outputs, shares, out)
        return out

    def _through_all(self, x: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Plain operators cannot pick an expert's tokens without waiting for the device, so each takes them all."""
        how, (tokens, hidden) = self.how, x.shape
        best, experts = scores.softmax(1).topk(how.chosen)
        if how.normalised:
            best /= best.sum(1, keepdim=True)
        shares = torch.zeros_like(scores).scatter_(1, experts, best)
        inputs, both, output = self.fc.gather(x), x.new_empty(tokens, 2 * self.width), x.new_empty(tokens, hidden)
        total = scores.new_zeros(tokens, hidden)
        for expert, share in enumerate(shares.split(1, dim=1)):
            plain_matmul(inputs, self.fc, self.fc_bias, both, expert * 2 * self.width)
            gate, activated = both.float().chunk(2, dim=1)
            if how.limit:
                gate, activated = gate.clamp(-how.limit, how.limit), activated.clamp(max=how.limit)
            activated = activated * torch.sigmoid(how.alpha * activated) * (gate + how.beta)
            plain_matmul(self.proj.gather(activated.to(x.dtype)), self.proj, self.proj_bias, output, expert * hidden)
            total += torch.where(share != 0, share * output, 0)  # an expert may overflow on a token that is not its own
        return total.to(x.dtype)
