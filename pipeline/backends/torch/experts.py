"""A layer's mixture of experts. It never waits for the device, so a CUDA graph can hold it."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

import torch

from pipeline.backends.torch.linear import DeviceWeight, fused_matmul, has_kernels, plain_matmul, token_bucket
from pipeline.spec.model import Experts


@dataclass(frozen=True)
class MoeLayer:
    """The router and the experts of one layer, on the device."""

    spec: Experts
    router: torch.Tensor  # float32, since a small error in a score would choose another expert
    router_bias: torch.Tensor | None
    fc: DeviceWeight  # the experts' input projections, stacked by rows; each one's second half is activated
    fc_bias: torch.Tensor | None
    proj: DeviceWeight
    proj_bias: torch.Tensor | None
    dtype: torch.dtype

    @property
    def signature(self) -> Hashable:
        """Returns a key that is equal for layers that launch the same kernels."""
        return self.fc.signature, self.proj.signature

    @property
    def intermediate_size(self) -> int:
        """Returns the number of channels that this rank has of each expert."""
        return len(self.fc.words) // (2 * self.spec.count)

    def new_input(self, num_tokens: int) -> torch.Tensor:
        """Returns an input of zeros."""
        return self.router.new_zeros(num_tokens, self.router.shape[1], dtype=self.dtype)

    def compile(self, bucket: int) -> None:
        """Compiles the kernels for `bucket` tokens by launching them. It skips the router, which uses cuBLAS."""
        self._fused_forward(self.new_input(1), self.router.new_zeros(1, self.spec.count), bucket)

    def __call__(self, x: torch.Tensor, bucket: int | None = None) -> torch.Tensor:
        """Returns the weighted sum of each token's experts.

        Kernels are chosen for `bucket` tokens if that is given, or else for those of x.
        """
        router_logits = torch.nn.functional.linear(x.float(), self.router, self.router_bias)
        if has_kernels(x):
            return self._fused_forward(x, router_logits, bucket or token_bucket(len(x)))
        return self._dense_forward(x, router_logits)

    def _fused_forward(self, x: torch.Tensor, router_logits: torch.Tensor, bucket: int) -> torch.Tensor:
        """Returns the layer's output from our kernels, which run each token through only its chosen experts."""
        from pipeline.kernels.experts import combine_expert_outputs, route, swiglu
        from pipeline.kernels.matmul import Routing

        spec = self.spec
        num_tokens, hidden_size = x.shape
        topk_ids = x.new_empty(num_tokens, spec.chosen, dtype=torch.int32)
        topk_weights = router_logits.new_empty(num_tokens, spec.chosen)
        routing = Routing(topk_ids.new_empty(spec.count, num_tokens), topk_ids.new_empty(spec.count))
        route(router_logits, spec, topk_ids, topk_weights, routing)

        # A tile has room for an expert that is twice as popular as the average.
        expert_bucket = token_bucket(math.ceil(2 * bucket * spec.chosen / spec.count))
        num_rows = num_tokens * spec.chosen
        fc_out = x.new_empty(num_rows, 2 * self.intermediate_size)
        fused_matmul(self.fc.gather(x), self.fc, self.fc_bias, fc_out, expert_bucket, routing)
        activated = x.new_empty(num_rows, self.intermediate_size)
        swiglu(fc_out, spec, activated)
        proj_out = x.new_empty(num_rows, hidden_size)
        fused_matmul(self.proj.gather(activated), self.proj, self.proj_bias, proj_out, expert_bucket, routing)
        out = x.new_empty(num_tokens, hidden_size)
        combine_expert_outputs(proj_out, topk_weights, out)
        return out

    def _dense_forward(self, x: torch.Tensor, router_logits: torch.Tensor) -> torch.Tensor:
        """Returns the layer's output from plain operators, which run every token through every expert.

        They cannot select an expert's tokens without waiting for the device.
        """
        num_tokens, hidden_size = x.shape
        topk_weights, topk_ids = router_logits.softmax(1).topk(self.spec.chosen)
        if self.spec.normalised:
            topk_weights /= topk_weights.sum(1, keepdim=True)
        routing_weights = torch.zeros_like(router_logits).scatter_(1, topk_ids, topk_weights)

        fc_in = self.fc.gather(x)
        fc_out = x.new_empty(num_tokens, 2 * self.intermediate_size)
        proj_out = x.new_empty(num_tokens, hidden_size)
        total = router_logits.new_zeros(num_tokens, hidden_size)
        for expert, weight in enumerate(routing_weights.split(1, dim=1)):
            plain_matmul(fc_in, self.fc, self.fc_bias, fc_out, expert * 2 * self.intermediate_size)
            activated = _swiglu(fc_out.float(), self.spec).to(x.dtype)
            plain_matmul(self.proj.gather(activated), self.proj, self.proj_bias, proj_out, expert * hidden_size)
            # An expert may overflow on a token that did not choose it, and 0 × inf is NaN.
            total += torch.where(weight != 0, weight * proj_out, 0)
        return total.to(x.dtype)


def _swiglu(fc_out: torch.Tensor, spec: Experts) -> torch.Tensor:
    """Returns the first half of the channels times the activation of the second, clamped as the model asks."""
    gate, activated = fc_out.chunk(2, dim=1)
    if spec.limit:
        gate = gate.clamp(-spec.limit, spec.limit)
        activated = activated.clamp(max=spec.limit)
    return activated * torch.sigmoid(spec.alpha * activated) * (gate + spec.beta)
