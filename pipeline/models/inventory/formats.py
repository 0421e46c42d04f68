"""The format that a quantization config gives each module. Only the size of a format matters here."""

import re
from collections.abc import Iterable
from fnmatch import translate
from typing import Any, NamedTuple

from pipeline.models.fields import Fields
from pipeline.models.packed.config import DeclaredQuantization, weight_groups
from pipeline.spec.sizes import Storage

_IGNORE_FIELDS = (
    "ignore",
    "exclude_modules",
    "modules_to_not_convert",
    "ignored_layers",
    "llm_int8_skip_modules",
)
# Checkpoints and transformers put different prefixes before the same layers.
_MODEL_PREFIX = re.compile(r"^((model|language_model|backbone|transformer)\.)+")
_WITHIN_EXPERTS = re.compile(r"(?<=\.experts)\.\d+(\..*)?$")


class QuantFormat(NamedTuple):
    """A way of storing quantized weights."""

    precision: str  # a key of DTYPE_BITS
    bits: int  # of one value
    group_bits: int = 0  # of one group's scale and zero point
    group_size: int | None = None  # the weights in a group, or None for a row

    def storage(self, columns: int) -> Storage:
        """Returns the storage of a matrix that has this many inputs."""
        return Storage(self.precision, round(self.bits + self.group_bits / (self.group_size or columns), 4))


_FP8 = QuantFormat("fp8", 8)  # with one scale for the whole matrix
_NVFP4 = QuantFormat("nvfp4", 4, group_bits=8, group_size=16)
_MXFP4 = QuantFormat("mxfp4", 4, group_bits=8, group_size=32)


class _ModuleNames:
    """The modules that a config lists: by name, by a part of the name, by a glob, or by `re:` and an expression."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._names = set()
        self._globs = []
        self._expressions = []
        for pattern in patterns:
            name = _WITHIN_EXPERTS.sub("", _MODEL_PREFIX.sub("", pattern))
            if pattern.startswith("re:"):
                self._expressions.append(_compile(pattern.removeprefix("re:")))
            elif "*" in name:
                self._globs += [re.compile(translate(name)), re.compile(translate(f"{name}.*"))]
            else:
                self._names.add(name)

    def __contains__(self, module: str) -> bool:
        short_name = _MODEL_PREFIX.sub("", module)
        parts = short_name.split(".")
        runs = (".".join(parts[start:stop]) for stop in range(1, len(parts) + 1) for start in range(stop))
        if not self._names.isdisjoint(runs):
            return True
        if any(glob.match(short_name) or glob.match(module) for glob in self._globs):
            return True
        # An expression is written for the files, which hold each expert's projections apart.
        in_files = module.replace(".experts.", ".experts.0.").replace("0.gate_up_proj", "0.up_proj")
        return any(expression.match(module) or expression.match(in_files) for expression in self._expressions)


def _compile(expression: str) -> re.Pattern[str]:
    """Returns the compiled expression. One that is not valid is taken literally, and left for the engine to refuse."""
    try:
        return re.compile(expression)
    except re.error:
        return re.compile(re.escape(expression))


class DeclaredFormats:
    """The format of each of a model's modules, as its quantization config declares them."""

    def __init__(self, scheme: DeclaredQuantization | None, expert_dtype: object = None) -> None:
        """Reads the scheme. `expert_dtype` is DeepSeek V4's field, which stands outside its quantization config."""
        self._named: list[tuple[_ModuleNames, QuantFormat]] = []
        self._default: QuantFormat | None = None  # for the layers' matrices that `_named` lacks
        self._ignored = _ModuleNames(())
        if expert_dtype == "fp4":
            self._named.append((_ModuleNames(["experts"]), _MXFP4))

        self.is_known = True  # False if the weights are quantized in a way that is not known here
        if scheme and not scheme.has_float_weights:
            ignored = [name for field in _IGNORE_FIELDS for name in scheme.fields.get(field, list[str], [])]
            self._ignored = _ModuleNames(ignored)
            self._read(scheme)
            self.is_known = bool(self._default or self._named)

    def of(self, module: str, *, only_if_named: bool = False) -> QuantFormat | None:
        """Returns the format of a module's matrix, or None if it is left in floats.

        `only_if_named` is for a module such as the head, which a scheme for all the layers does not cover.
        """
        if module in self._ignored:
            return None
        for names, weight_format in self._named:
            if module in names:
                return weight_format
        return None if only_if_named else self._default

    def of_quantized(self, module: str) -> QuantFormat | None:
        """Returns the format of a module whose files show that it is quantized, whatever the config's lists say."""
        named = [weight_format for _, weight_format in self._named]
        return self.of(module) or self._default or min(named, key=lambda each: each.bits, default=None)

    def _read(self, scheme: DeclaredQuantization) -> None:
        """Sets the formats of the modules that the scheme names, and the format of the others."""
        fields = scheme.fields
        by_module = fields.get("quantized_layers", dict[str, dict[str, Any]], {})
        if by_module:
            self._read_modelopt_layers(by_module, fields.where)
        elif scheme.method == "mxfp4":
            self._named.append((_ModuleNames(["experts"]), _MXFP4))
        elif scheme.method == "compressed-tensors":
            self._read_config_groups(fields)
        else:
            self._default = _uniform_format(scheme)

    def _read_modelopt_layers(self, by_module: dict[str, dict[str, Any]], where: str) -> None:
        """Adds the formats of Model Optimizer's mixed precision, which names each quantized module."""
        modules: dict[QuantFormat, list[str]] = {}
        for module, entry in by_module.items():
            weight_format = _modelopt_format(Fields(entry, f"{module} of {where}"))
            if weight_format:
                modules.setdefault(weight_format, []).append(module)
        self._named += [(_ModuleNames(names), weight_format) for weight_format, names in modules.items()]

    def _read_config_groups(self, fields: Fields) -> None:
        """Adds the formats of compressed-tensors' groups. The target "Linear" stands for every matrix."""
        for group in weight_groups(fields).values():
            targets = group.get("targets", list[str], ["Linear"])
            weight_format = _compressed_tensors_format(group.section("weights"))
            self._named.append((_ModuleNames(targets), weight_format))
            if "Linear" in targets:
                self._default = weight_format


def _uniform_format(scheme: DeclaredQuantization) -> QuantFormat | None:
    """Returns the format of a scheme that treats all matrices alike, or None if the scheme is not known."""
    fields = scheme.fields
    if scheme.method.startswith("modelopt"):
        return _modelopt_format(fields)
    if scheme.method == "fp8":
        scale_bits = 8 if fields.raw.get("scale_fmt") == "ue8m0" else 32
        return _fp8_in_blocks(fields.get("weight_block_size", tuple[int, int], None), scale_bits)
    if scheme.method == "fbgemm_fp8":
        return QuantFormat("fp8", 8, group_bits=32)
    if scheme.method == "bitsandbytes":
        if fields.flag("load_in_4bit", False):
            return QuantFormat("fp4", 4, group_bits=32, group_size=64)
        return QuantFormat("int8", 8, group_bits=32)
    if scheme.method in ("gptq", "awq", "auto-round"):
        bits = fields.size("bits", fields.size("w_bit", 4))
        return _integers(bits, fields.get("group_size", int, 128), has_zero_points=True)
    return None


def _modelopt_format(fields: Fields) -> QuantFormat | None:
    """Returns the format that Model Optimizer's `quant_algo` names, or None if it is not known."""
    algo = fields.get("quant_algo", str, "").upper()
    if "NVFP4" in algo:
        return _NVFP4._replace(group_size=fields.size("group_size", 16))
    if "MXFP4" in algo:
        return _MXFP4
    if algo.startswith(("W4A", "INT4")):
        return _integers(4, fields.get("group_size", int, 128), has_zero_points=False)
    if algo == "MXFP8":
        return QuantFormat("fp8", 8, group_bits=8, group_size=32)
    if algo in ("FP8_PB_WO", "FP8_BLOCK_SCALES"):
        return _fp8_in_blocks((128, 128), scale_bits=32)
    if "FP8" in algo:
        return _FP8
    if algo.startswith(("W8A", "INT8")):
        return _integers(8, 0, has_zero_points=False)
    return None


def _compressed_tensors_format(weights: Fields) -> QuantFormat:
    """Returns the format in the `weights` of one of compressed-tensors' groups."""
    bits = weights.size("num_bits", 8)
    group_size = weights.get("group_size", int, 0)
    if weights.get("type", str, "int") == "int":
        return _integers(bits, group_size, has_zero_points=not weights.flag("symmetric", True))
    if bits == 4:
        return _MXFP4 if group_size == _MXFP4.group_size else _NVFP4
    if weights.get("strategy", str, "") == "channel":
        return QuantFormat("fp8", 8, group_bits=16)
    if group_size > 0:
        return QuantFormat("fp8", 8, group_bits=8, group_size=group_size)
    return _fp8_in_blocks(weights.get("block_structure", tuple[int, int], None), scale_bits=16)


def _fp8_in_blocks(block: tuple[int, int] | None, scale_bits: int) -> QuantFormat:
    """Returns FP8 with a scale for each block of so many rows and columns, or for the whole matrix without blocks."""
    if not block or min(block) < 1:
        return _FP8
    return QuantFormat("fp8", 8, scale_bits, block[0] * block[1])


def _integers(bits: int, group_size: int, *, has_zero_points: bool) -> QuantFormat:
    """Returns integers with a 16-bit scale for each group. A `group_size` below 1 stands for a whole row."""
    group_bits = 16 + bits if has_zero_points else 16
    return QuantFormat("int4" if bits <= 4 else "int8", bits, group_bits, group_size if group_size > 0 else None)
