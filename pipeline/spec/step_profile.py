"""What a backend tells the speed forecast about its forward steps."""

from collections.abc import Callable
from typing import NamedTuple


class GpuKernels(NamedTuple):
    """How near a GPU's rates the kernels come. benchmarks/forecast.py fits the defaults to TensorRT-LLM's figures."""

    bandwidth_share: float = 0.78
    peak_share: float = 0.71
    passes: float = 31.0  # over a token's hidden vector in each layer, which tp does not divide
    all_reduce_s: float = 4.0e-6  # for each doubling of the ranks
    pcie_share: float = 0.49
    layer_s: float = 48e-6  # to start a layer's kernels
    overlap: float = 0.0  # of the shorter of reading the weights and multiplying, the share that the longer hides
    weight_rate: float = 1.0  # of reading weights, over that of other bytes; less where unpacking them sets the pace
    attention_rate: float = 1.0  # of a prompt's attention scores, over that of the products
    widens_weights: bool = False  # narrow weights take time to turn into 16 bits, for each tile of tokens


class HostWork(NamedTuple):
    """The seconds that a step spends on the host. The defaults are our scheduler's."""

    step_s: float = 30e-6
    row_s: float = 6.5e-6  # to schedule one sequence and hand on its token
    sampled_logit_s: float = 0.0  # for each logit of a row that has a temperature, where the host samples
    overlapped: bool = False  # the GPU runs the previous step meanwhile


class Coverage(NamedTuple):
    """What a backend has been timed on. A forecast of anything else has a wider range."""

    gpus: tuple[str, ...] = ()  # hardware presets
    precisions: tuple[str, ...] = ()  # of the weights
    split_models: bool = False
    mixtures: bool = False


class StepProfile(NamedTuple):
    """How a backend spends a step. The defaults are our scheduler's, over a contiguous KV cache."""

    # Of the longest sequence in a step, the KV cache positions that every row reads. None: each reads its own tokens.
    attended_positions: Callable[[int], int] | None = None
    cache_passes: int = 1  # over those positions; more where attention works on a copy
    mixes_prompts: bool = False  # a prompt shares a step with the sequences that are decoding
    overlaps_stages: bool = False  # pipeline stages work on different requests at once
    host: HostWork = HostWork()
    sampling_passes: float = 3.0  # over the logits of a row that has a temperature, where the GPU samples
    kernels: GpuKernels = GpuKernels()
    measured: Coverage = Coverage()
    revision: int = 0  # raise it when this description changes so much that earlier runs must not calibrate it


TENSORRT_LLM = StepProfile(
    mixes_prompts=True,
    overlaps_stages=True,
    host=HostWork(step_s=0.0, row_s=6.5e-6),  # fitted with the kernels' constants, and so includes sampling
    sampling_passes=0.0,
    measured=Coverage(
        gpus=("a100_40gb", "a100_80gb", "b200", "gh200", "h100", "h200", "l40s", "rtx_pro_6000"),
        precisions=("float16", "bfloat16", "fp8", "fp4"),
        split_models=True,
        mixtures=True,
    ),
)
