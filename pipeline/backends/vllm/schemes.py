"""The published quantization that vLLM loads, and the devices and dtypes that each format needs.

The figures are those of `get_min_capability` and `get_supported_act_dtypes` in vLLM's quantization configs. They are
low, since Marlin's kernels read FP8 and FP4 weights on GPUs that have no such arithmetic.
"""

from typing import NamedTuple

from pipeline.backends.vllm.architectures import add_problem_of, known_release
from pipeline.backends.vllm.installation import Installation, stored_release
from pipeline.backends.vllm.options import LIBRARY
from pipeline.backends.vllm.published_config import published_config
from pipeline.config import Config
from pipeline.errors import Problem
from pipeline.models.packed.config import DeclaredQuantization, weight_groups
from pipeline.spec.base import Dtype
from pipeline.spec.hardware import Device
from pipeline.spec.plan import Findings

_HALF: tuple[Dtype, ...] = ("bfloat16", "float16")
_FP8_SM = 89
_FP4_SM = 100
_NVFP4_BLOCK = 16


class _Format(NamedTuple):
    """What vLLM needs to run one format of weights."""

    name: str
    min_sm: int = 0
    native_sm: int = 0  # an older GPU widens the weights as it multiplies
    dtypes: tuple[Dtype, ...] = _HALF
    has_cpu_kernels: bool = True

    @property
    def is_microscaled(self) -> bool:
        return self.name.endswith(("NVFP4", "MXFP4", "MXFP8"))


_NVFP4 = _Format("NVFP4", native_sm=_FP4_SM, has_cpu_kernels=False)
_MXFP8 = _Format("MXFP8", min_sm=80, native_sm=_FP4_SM, dtypes=("bfloat16",))
_MODELOPT_FP8 = _Format("FP8", min_sm=80, native_sm=_FP8_SM)
_BY_METHOD = {
    "fp8": _Format("FP8", native_sm=_FP8_SM),
    "mxfp4": _Format("MXFP4", min_sm=80, native_sm=_FP4_SM, dtypes=("bfloat16",)),
    "mxfp8": _MXFP8,
    "experts_int8": _Format("int8", min_sm=80),
}
# Model Optimizer's quant_algo. vLLM loads no other, such as its AWQ or SmoothQuant.
_BY_MODELOPT_ALGO = {
    "FP8": _MODELOPT_FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": _MODELOPT_FP8,
    "FP8_PB_WO": _MODELOPT_FP8,
    "W8A16_FP8": _Format("FP8", min_sm=80),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4._replace(native_sm=0),
    "MXFP8": _MXFP8,
    "INT8_PB_WO": _Format("int8"),
    "MIXED_PRECISION": _Format("mixed precision"),
}
# The `format` of compressed-tensors.
_BY_COMPRESSED_FORMAT = {
    "nvfp4-pack-quantized": _NVFP4,
    "mxfp4-pack-quantized": _Format("MXFP4", min_sm=80, native_sm=_FP4_SM),
    "float-quantized": _Format("FP8", native_sm=_FP8_SM),
}


def _format_of(scheme: DeclaredQuantization) -> _Format | None:
    """Returns the scheme's format, or None for one of Model Optimizer's that vLLM lacks."""
    raw = scheme.fields.raw
    if scheme.method == "modelopt":
        algo = str(raw.get("quant_algo")).upper()
        if algo == "MIXED_PRECISION" and "NVFP4" in str(raw.get("quantized_layers")):
            return _NVFP4._replace(name="mixed precision with NVFP4")
        return _BY_MODELOPT_ALGO.get(algo)
    if scheme.method == "compressed-tensors":
        other = _Format(scheme.method, dtypes=(*_HALF, "float32"))
        return _BY_COMPRESSED_FORMAT.get(str(raw.get("format")), other)
    return _BY_METHOD.get(scheme.method, _Format(scheme.method))


def loads_scheme(release: Installation, scheme: DeclaredQuantization) -> bool:
    """Returns whether the release loads weights in this scheme, on some device."""
    methods = release.quantization_methods or stored_release().quantization_methods
    return scheme.method in methods and _format_of(scheme) is not None


def is_microscaled(scheme: DeclaredQuantization) -> bool:
    """Returns whether the weights are in NVFP4, MXFP4 or MXFP8, wholly or in part."""
    weight_format = _format_of(scheme)
    return bool(weight_format and weight_format.is_microscaled)


def scheme_dtypes(scheme: DeclaredQuantization) -> tuple[Dtype, ...]:
    """Returns the dtypes that the scheme's kernels compute in, the preferred one first."""
    weight_format = _format_of(scheme)
    return weight_format.dtypes if weight_format else _HALF


def block_size(scheme: DeclaredQuantization) -> int:
    """Returns how many neighbouring inputs share a scale, or 1 if a split cannot cut such a block."""
    configs = [scheme.fields.raw]
    if scheme.method == "compressed-tensors":
        configs = [group.section("weights").raw for group in weight_groups(scheme.fields).values()]
    elif scheme.method == "modelopt" and "NVFP4" in scheme.algo:
        return _NVFP4_BLOCK

    sizes = [1]
    for each in configs:
        block = each.get("weight_block_size") or each.get("block_structure")
        size = block[-1] if isinstance(block, list) else each.get("group_size")
        if type(size) is int:
            sizes.append(size)
    return max(sizes)


def check_scheme(config: Config, device: Device, findings: Findings) -> None:
    """Adds a problem if vLLM cannot run the published quantization on the device, or else a note on how it does."""
    scheme = published_config(config).scheme
    if not scheme or scheme.has_float_weights:
        return

    release = known_release(config.settings)
    weight_format = _format_of(scheme)
    if not (weight_format and loads_scheme(release, scheme)):
        cause = f"is quantized with {scheme.algo}, which {LIBRARY} {release.version} does not load"
        unknown = config.problem("model.source", cause, {"backend": "auto"}, advice="Give the unquantized model")
        add_problem_of(release, config, findings, unknown)
        return

    problem = _device_problem(config, weight_format, device)
    if problem:
        findings.add(problem)
        return
    note = f"The weights are loaded as they were published, in {weight_format.name}."
    if device.sm and device.sm < weight_format.native_sm:
        note += f" A GPU before sm{weight_format.native_sm} has no such arithmetic, and widens them as it multiplies."
    findings.notes.append(note)


def _device_problem(config: Config, weight_format: _Format, device: Device) -> Problem | None:
    """Returns a problem if vLLM has no kernels for the format on the device, or else None."""
    lead_in = f"is quantized with {weight_format.name}, which {LIBRARY} runs only on"
    if not device.is_gpu and not weight_format.has_cpu_kernels:
        advice = "Give the unquantized model, or name a GPU, as in hardware=b200"
        return config.problem("model.source", f"{lead_in} a GPU", advice=advice)
    if device.sm and device.sm < weight_format.min_sm:
        cause = f"{lead_in} sm{weight_format.min_sm} or later, and the GPU is {device.target}"
        advice = "Give the unquantized model, or use a newer GPU"
        return config.problem("model.source", cause, advice=advice, limit=weight_format.min_sm)
    return None
