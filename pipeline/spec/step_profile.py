"""What a backend tells the speed forecast about its forward steps."""

from collections.abc import Callable
from typing import NamedTuple


class GpuKernels(NamedTuple):
    """How close a backend's kernels come to a GPU's rates.

    benchmarks/forecast.py fits the defaults to TensorRT-LLM's published figures.
    """

    bandwidth_share: float = 0.78  # of the memory bandwidth that is reached
    peak_share: float = 0.71  # of the peak FLOPs that is reached
    passes: float = 31.0  # over a token's hidden vector in each layer, which tp does not divide
    all_reduce_s: float = 4.0e-6  # for each doubling of the ranks
    pcie_share: float = 0.49  # of a PCIe link's bandwidth that is reached
    layer_s: float = 48e-6  # to launch a layer's kernels
    overlap: float = 0.0  # reading the weights and multiplying overlap by this share of the shorter of the two
    weight_rate: float = 1.0  # of reading weights, relative to other bytes. It is lower where unpacking sets the pace
    attention_rate: float = 1.0  # of computing a prompt's attention scores, relative to matrix products
    dequantizes_weights: bool = False  # quantized weights are turned into 16 bits for each tile of tokens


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

    # Maps the length of a step's longest sequence to the KV cache positions that every row reads.
    # None means that each row reads only its own tokens.
    attended_positions: Callable[[int], int] | None = None
    cache_passes: int = 1  # over those positions. There are more where attention works on a copy
    evicts_beyond_window: bool = False  # a layer with a sliding window neither keeps nor reads older tokens
    mixes_prompts: bool = False  # a prompt shares a step with the sequences that are decoding
    overlaps_stages: bool = False  # pipeline stages work on different requests at once
    host: HostWork = HostWork()
    sampling_passes: float = 3.0  # over the logits of a row that has a temperature, where the GPU samples
    kernels: GpuKernels = GpuKernels()
    measured: Coverage = Coverage()
    revision: int = 0  # raise it when the profile changes so much that earlier runs must not calibrate it


TENSORRT_LLM = StepProfile(
    mixes_prompts=True,
    overlaps_stages=True,
    host=HostWork(step_s=0.0, row_s=6.5e-6),  # fitted with the kernels' constants, so it includes sampling
    sampling_passes=0.0,
    measured=Coverage(
        gpus=("a100_40gb", "a100_80gb", "b200", "gh200", "h100", "h200", "l40s", "rtx_pro_6000"),
        precisions=("float16", "bfloat16", "fp8", "fp4"),
        split_models=True,
        mixtures=True,
    ),
)
