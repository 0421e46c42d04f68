"""Reads each quantization tool's config into a Packing."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from pipeline.errors import Problem, Refused
from pipeline.models.families import FAMILIES
from pipeline.models.fields import RESTORE_ADVICE, Fields, Unconvertible
from pipeline.models.packed import ALWAYS_FLOATS, GIVE_UNQUANTIZED
from pipeline.models.packed.config import DeclaredQuantization, weight_groups
from pipeline.models.parts import Part, expert_count, part_shapes, tensor_sources
from pipeline.spec.artifacts import Packing
from pipeline.spec.base import Positive
from pipeline.spec.model import ModelSpec

_GROUP_SIZE = Annotated[int, msgspec.Meta(ge=-1, le=2**31 - 1)]
_GPTQ_LAYOUT_FIELDS = {"bits", "group_size", "sym", "desc_act", "static_groups", "pack_dtype", "adapter"}
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_MODELOPT_BLOCK_ALGOS = ("FP8_PB_WO", "fp8_pb_wo", "FP8_BLOCK_SCALES")  # all are FP8 in square blocks
# The layout of each of auto-round's values for packing_format. The first is the default.
_AUTO_ROUND_LAYOUTS: dict[str, Literal["gptq", "gptq_v2", "awq"]] = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}
_ONE_SCHEME_ONLY = "Only one scheme for all the weights is supported"

_ModuleFilter = Callable[[str], bool]  # takes a module's published name
# What each tool's reader returns: how weights are packed, and which modules are.
_Scheme = tuple[Packing, _ModuleFilter]


def packing_of(declared: DeclaredQuantization, model: ModelSpec) -> Packing:
    """Returns how the weights are packed, and in which modules. Raises Unconvertible if they cannot be unpacked."""
    packing, is_quantized = _read_scheme(declared)
    is_packed = {part: is_quantized(name) for part, name in _quantizable_module_names(model).items()}

    modules = sorted({part.module for part in is_packed if is_packed[part]})
    if packing.format == "mxfp4" and not modules:
        raise Refused(
            f"{declared.fields.where} declares mxfp4, which is a format of gpt-oss's experts, and this is a "
            f"{model.family} model. Give the unquantized model; if this is it, remove quantization_config."
        )
    exceptions = [f"{part.layer}.{part.module}" for part in is_packed if part.module in modules and not is_packed[part]]
    return replace(packing, modules=tuple(modules), but=tuple(exceptions))


def is_known_scheme(declared: DeclaredQuantization) -> bool:
    """Returns whether the config declares a scheme whose weights can be unpacked, whatever the architecture."""
    try:
        _read_scheme(declared)
    except Refused:
        return False
    return True


def _read_scheme(declared: DeclaredQuantization) -> _Scheme:
    """Returns the packing that a config declares, and a filter for the modules that are quantized.

    Raises Unconvertible, with advice to give the unquantized model, for a method or a scheme that is not supported.
    """
    fields = declared.fields
    if declared.method not in _READERS:
        cause = f"{fields.where} declares {declared.method}, and only {', '.join(_READERS)} are unpacked"
        raise Unconvertible(Problem(cause, advice=GIVE_UNQUANTIZED))
    try:
        # auto-round records here the rotations that its own kernels apply to activations, whatever the format.
        fields.require(rotation_config={}, spinquant_config={})
        return _READERS[declared.method](fields)
    except Unconvertible as error:
        problem = error.details[0]
        raise Unconvertible(problem._replace(cause=problem.cause.removesuffix("."), advice=GIVE_UNQUANTIZED)) from None


def _quantizable_module_names(model: ModelSpec) -> dict[Part, str]:
    """Returns the published name of each matrix that may stay packed. A layer's first expert stands for them all."""
    sources = tensor_sources(model, FAMILIES[model.family].naming(model))
    float_modules = (*ALWAYS_FLOATS, "head") if model.tied_head else ALWAYS_FLOATS

    names = {}
    for part, shape in part_shapes(model).items():
        if part.kind == "weight" and len(shape) > 1 and part.module not in float_modules:
            published_part = part._replace(expert=0) if expert_count(model, part) else part
            names[part] = sources[published_part].name.removesuffix(".weight")
    return names


def _read_gptq(fields: Fields) -> _Scheme:
    """Returns the scheme of an AutoGPTQ or GPTQModel config."""
    fields.require(is_marlin_format=False, pack_dtype="int32")
    format_field = "checkpoint_format" if "checkpoint_format" in fields.raw else "format"
    layout = _one_of(fields, format_field, "gptq", "gptq_v2")
    group_size = _group_size(fields, "group_size")
    reordered = fields.flag("desc_act", False) and not fields.flag("static_groups", False) and group_size is not None
    bits = _one_of(fields, "bits", 4, 2, 3, 8)
    packing = Packing(layout, "int", bits, group_size, symmetric=fields.flag("sym", True), reordered=reordered)

    listed = tuple(name for names in fields.get("modules_in_block_to_quantize", list[list[str]], []) for name in names)
    quantizes_head = fields.flag("lm_head", False)
    is_excluded = _gptq_exclusions(fields)

    def is_quantized(name: str) -> bool:
        if is_excluded(name):
            return False
        if not _is_in_layer(name):
            return quantizes_head
        return not listed or name.endswith(listed)

    return packing, is_quantized


def _gptq_exclusions(fields: Fields) -> _ModuleFilter:
    """Returns a filter for the modules that GPTQModel's `dynamic` leaves unquantized.

    The first pattern that matches a module decides, and a pattern after `-:` excludes the module. Raises Unconvertible
    for a pattern that gives its modules another scheme.
    """
    rules = []
    for key, overrides in fields.get("dynamic", dict[str, dict[str, Any] | bool | None], {}).items():
        excludes = key.startswith("-:")
        if not excludes and isinstance(overrides, dict):
            layout_fields = overrides.keys() & _GPTQ_LAYOUT_FIELDS
            if any(overrides[name] != fields.raw.get(name) for name in layout_fields):
                raise fields.unsupported("dynamic", "patterns that leave modules out, and one scheme for the rest")
        pattern = key.removeprefix("-:" if excludes else "+:")
        rules.append((_name_matcher([f"re:{pattern}"], fields), excludes))

    def is_excluded(name: str) -> bool:
        for matches, excludes in rules:
            if matches(name):
                return bool(excludes)
        return False

    return is_excluded


def _read_awq(fields: Fields) -> _Scheme:
    """Returns the scheme of an AutoAWQ config."""
    _one_of(fields, "version", "gemm", "GEMM")
    has_old_names = "w_bit" in fields.raw
    bits = _one_of(fields, "w_bit" if has_old_names else "bits", 4)
    group_size = _group_size(fields, "q_group_size" if has_old_names else "group_size")
    # auto-round says `zero_point: false` of symmetric levels, and stores their zero points all the same.
    packing = Packing("awq", "int", bits, group_size, symmetric=False)
    return packing, _layer_modules_except(fields, "modules_to_not_convert")


def _read_auto_round(fields: Fields) -> _Scheme:
    """Returns the scheme of auto-round's own format, which is GPTQ's or AWQ's tensors under a config of its own."""
    fields.require(data_type="int")
    symmetric = fields.flag("sym", True)
    if not symmetric and not fields.get("packing_format", str, None):
        raise Unconvertible(f"{fields.where} has no packing_format, which says how its zero points are stored")
    layout = _AUTO_ROUND_LAYOUTS[_one_of(fields, "packing_format", *_AUTO_ROUND_LAYOUTS)]
    supported_bits = (4,) if layout == "awq" else (4, 2, 3, 8)
    bits = _one_of(fields, "bits", *supported_bits)
    group_size = _group_size(fields, "group_size")
    packing = Packing(layout, "int", bits, group_size, symmetric=symmetric and layout != "awq")

    common = {"data_type": "int", "bits": bits, "group_size": group_size or -1, "sym": symmetric}
    float_patterns = []
    also_quantized = []
    for name, overrides in fields.get("extra_config", dict[str, dict[str, Any]], {}).items():
        if Fields(overrides, fields.where).size("bits", bits) >= 16:
            float_patterns.append(f"re:.*(?:{name})")
            continue
        for key, value in common.items():
            if overrides.get(key) not in (None, value):
                cause = f"mixes schemes: extra_config gives {name} {key}={overrides[key]}, and the rest have {value}"
                raise Unconvertible(f"{fields.where} {cause}. {_ONE_SCHEME_ONLY}")
        also_quantized.append(name)

    is_float = _name_matcher(float_patterns, fields)
    return packing, lambda name: (_is_in_layer(name) or name in also_quantized) and not is_float(name)


def _read_fp8(fields: Fields) -> _Scheme:
    """Returns the scheme of transformers' fp8 and fbgemm_fp8 configs."""
    _one_of(fields, "fmt", "e4m3", "float8_e4m3fn")
    block_rows, block_columns = fields.get("weight_block_size", tuple[Positive, Positive], (1, None))
    is_quantized = _layer_modules_except(fields, "modules_to_not_convert", "ignored_layers")
    return Packing("fp8", "float", bits=8, group_size=block_columns, group_rows=block_rows), is_quantized


def _read_modelopt(fields: Fields) -> _Scheme:
    """Returns the scheme of a Model Optimizer config. Only its FP8 schemes can be unpacked."""
    is_quantized = _layer_modules_except(fields, "exclude_modules", "ignore")
    algo = _one_of(fields, "quant_algo", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", *_MODELOPT_BLOCK_ALGOS)
    if algo in _MODELOPT_BLOCK_ALGOS:
        block_size = fields.size("group_size", 128)
        return Packing("fp8", "float", bits=8, group_size=block_size, group_rows=block_size), is_quantized
    return Packing("fp8", "float", bits=8, group_size=None), is_quantized


def _read_mxfp4(fields: Fields) -> _Scheme:
    """Returns the scheme of gpt-oss's experts."""
    # Twice each FP4 value is a whole number, so the weights are read as 8-bit integers, with no loss.
    packing = Packing("mxfp4", "int", bits=8, group_size=32)
    return packing, lambda name: name.endswith((".experts.gate_up_proj", ".experts.down_proj"))


def _read_compressed_tensors(fields: Fields) -> _Scheme:
    """Returns the one scheme that all of a compressed-tensors config's groups of weights must share."""
    fields.require(transform_config={})
    fields.section("sparsity_config").require(format="dense")
    if fields.raw.get("format") == "dense":
        raise Unconvertible(
            f"{fields.where} declares quantized weights, but they were saved as floats (format: dense). "
            "Only folders saved with save_compressed=True are read"
        )
    _one_of(fields, "format", *_COMPRESSED_FORMATS, "mixed-precision")
    _one_of(fields, "quantization_status", "compressed", "frozen")

    groups = weight_groups(fields)
    if not groups:
        raise Unconvertible(f"{fields.where} declares a format of quantized weights, but no config_groups for them")
    for group in groups.values():
        _one_of(group, "format", *_COMPRESSED_FORMATS)
    packings = {name: _read_compressed_weights(group.section("weights")) for name, group in groups.items()}
    if len(set(packings.values())) > 1:
        schemes = ", ".join(f"{name} is {_format_packing(packing)}" for name, packing in packings.items())
        cause = f"mixes schemes in its config_groups: {schemes}"
        raise Unconvertible(f"{fields.where} {cause}. {_ONE_SCHEME_ONLY}")

    targets = [target for group in groups.values() for target in group.get("targets", list[str], ["Linear"])]
    is_target = _name_matcher(targets, fields)
    is_ignored = _name_matcher(fields.get("ignore", list[str], []), fields)
    packing = next(iter(packings.values()))
    return packing, lambda name: ("Linear" in targets or is_target(name)) and not is_ignored(name)


def _read_compressed_weights(fields: Fields) -> Packing:
    """Returns the packing that the `weights` of one of compressed-tensors' config_groups describes."""
    number = _one_of(fields, "type", "int", "float")
    supported_bits = (8, 4) if number == "int" else (8,)
    bits = _one_of(fields, "num_bits", *supported_bits)

    group_rows = 1
    group_size = None
    match _one_of(fields, "strategy", "tensor", "channel", "group", "block"):
        case "group":
            group_size = fields.size("group_size")
        case "block":
            group_rows, group_size = fields.get("block_structure", tuple[Positive, Positive])

    symmetric = fields.flag("symmetric", True)
    if number == "float":
        fields.require(symmetric=True)
    reordered = fields.raw.get("actorder") in ("group", "dynamic", True)
    return Packing(
        "compressed-tensors", number, bits, group_size, group_rows=group_rows, symmetric=symmetric, reordered=reordered
    )


def _format_packing(packing: Packing) -> str:
    """Returns a packing in words, such as "int4 in groups of 128 with zero points"."""
    words = [f"{packing.number}{packing.bits}"]
    if packing.group_rows > 1:
        words.append(f"in blocks of {packing.group_rows} x {packing.group_size}")
    elif packing.group_size:
        words.append(f"in groups of {packing.group_size}")
    if not packing.symmetric:
        words.append("with zero points")
    if packing.reordered:
        words.append("in activation order")
    return " ".join(words)


# The reader for each quant_method.
_READERS = {
    "gptq": _read_gptq,
    "awq": _read_awq,
    "auto-round": _read_auto_round,
    "compressed-tensors": _read_compressed_tensors,
    "fp8": _read_fp8,
    "fbgemm_fp8": _read_fp8,
    "modelopt": _read_modelopt,
    "mxfp4": _read_mxfp4,
}


def _one_of(fields: Fields, name: str, *supported: Any) -> Any:
    """Returns a field, or the first of `supported` if it is absent. Raises Unconvertible for an unsupported value."""
    default = supported[0]
    value = fields.get(name, type(default), default)
    if value not in supported:
        raise fields.unsupported(name, ", ".join(map(str, supported)))
    return value


def _group_size(fields: Fields, name: str) -> int | None:
    """Returns how many inputs share a scale, which is 128 if the field is absent, or None if a whole row does."""
    size: int = fields.get(name, _GROUP_SIZE, 128)
    return size if size > 0 else None


def _is_in_layer(name: str) -> bool:
    """Returns whether a published module's name has a layer's number in it."""
    return bool(re.search(r"\.\d+\.", name))


def _layer_modules_except(fields: Fields, *list_names: str) -> _ModuleFilter:
    """Returns a filter for every module in a layer, except those in the config's lists of these names.

    An entry is a run of the dotted words in a module's name, and may have a `*`.
    """
    entries = [entry for name in list_names for entry in fields.get(name, list[str], [])]
    globs = [f"*.{entry}.*" for entry in entries if "*" in entry]
    substrings = [f".{entry}." for entry in entries if "*" not in entry]

    def is_quantized(name: str) -> bool:
        dotted = f".{name}."
        is_listed = any(part in dotted for part in substrings) or any(fnmatchcase(dotted, glob) for glob in globs)
        return _is_in_layer(name) and not is_listed

    return is_quantized


def _name_matcher(entries: list[str], fields: Fields) -> _ModuleFilter:
    """Returns a filter for the names that equal an entry, or begin with a match of an entry's pattern after `re:`.

    That is how compressed-tensors lists modules. Raises Refused for a pattern that is not valid.
    """
    try:
        patterns = [re.compile(entry.removeprefix("re:")) for entry in entries if entry.startswith("re:")]
    except re.error as error:
        raise Refused(f"{fields.where} has a pattern that is not valid: {error}. {RESTORE_ADVICE}.") from None
    names = set(entries)
    return lambda name: name in names or any(pattern.match(name) for pattern in patterns)
