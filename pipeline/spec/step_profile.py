"""What a backend tells the speed forecast about its forward steps."""

from collections.abc import Callable
from typing import NamedTuple


class GpuKernels(NamedTuple):
    """How close a backend's kernels come to a GPU's rates.

    benchmarks/forecast.py fits the defaults to TensorRT-LLM's published figures.
    """

    bandwidth_share: float = 0.78  # the share of the memory bandwidth that the kernels reach
    peak_share: float = 0.71  # the share of the peak FLOPs that the kernels reach
    passes: float = 31.0  # how often a layer reads or writes a token's hidden vector, which tp does not divide
    all_reduce_s: float = 4.0e-6  # the latency that each doubling of the ranks adds to an all-reduce
    pcie_share: float = 0.49  # the share of a PCIe link's bandwidth that an all-reduce reaches
    layer_s: float = 48e-6  # the time to launch one layer's kernels
    overlap: float = 0.0  # the share of the shorter of reading weights and multiplying that the longer one hides
    weight_rate: float = 1.0  # how fast weights are read, relative to other bytes; lower where unpacking sets the pace
    attention_rate: float = 1.0  # how fast a prompt's attention scores are computed, relative to matrix products
    dequantizes_weights: bool = False  # quantized weights are turned into 16 bits for each tile of tokens


class HostWork(NamedTuple):
    """The seconds that a step spends on the host. The defaults are our scheduler's."""

    step_s: float = 30e-6  # the fixed time of a step
    row_s: float = 6.5e-6  # the time to schedule one sequence and hand on its token
    sampled_logit_s: float = 0.0  # the time for each logit of a row that has a temperature, where the host samples
    overlapped: bool = False  # the GPU runs the previous step meanwhile


# On one AVX-512 core, a logit takes 0.9 ns with a temperature alone, and 1.6 with top_p too.
NUMPY_SAMPLING = HostWork(sampled_logit_s=1.5e-9)


class CpuAllReduce(NamedTuple):
    """The seconds that one all-reduce takes among ranks that share a CPU."""

    latency_s: float  # the time that each doubling of the ranks adds
    value_s: float  # the time to fetch and add one value of another rank


class Coverage(NamedTuple):
    """What a backend has been timed on. A forecast of anything else has a wider range."""

    gpus: tuple[str, ...] = ()  # the hardware presets that were timed
    precisions: tuple[str, ...] = ()  # the types of weights that were timed
    split_models: bool = False  # a model that is split over several ranks was timed
    mixtures: bool = False  # a mixture of experts was timed


class StepProfile(NamedTuple):
    """How a backend spends a step. The defaults are our scheduler's, over a contiguous KV cache."""

    # Maps the length of a step's longest sequence to the KV cache positions that every row reads.
    # None means that each row reads only its own tokens.
    attended_positions: Callable[[int], int] | None = None
    cache_passes: int = 1  # how many passes a step makes over those positions; more where attention works on a copy
    evicts_beyond_window: bool = False  # a layer with a sliding window neither keeps nor reads older tokens
    mixes_prompts: bool = False  # a prompt shares a step with the sequences that are decoding
    overlaps_stages: bool = False  # pipeline stages work on different requests at once
    host: HostWork = HostWork()
    sampling_passes: float = 3.0  # how many passes a GPU's sampler makes over the logits of a row with a temperature
    kernels: GpuKernels = GpuKernels()
    cpu_float_bits: int = 32  # the bits of a float weight, as a CPU's matrix products read it
    cpu_all_reduce: CpuAllReduce | None = None  # None: it cuts the graph, which costs as much as a layer's overhead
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
