"""Reads each quantization tool's config into a Packing."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from pipeline.errors import Problem, Refused
from pipeline.models.families import FAMILIES
from pipeline.models.fields import Fields, Unconvertible
from pipeline.models.packed import ALWAYS_FLOATS, GIVE_UNQUANTIZED
from pipeline.models.packed.config import DeclaredQuantization, weight_groups
from pipeline.models.parts import expert_count, part_shapes, tensor_sources
from pipeline.spec.artifacts import Packing
from pipeline.spec.base import Positive
from pipeline.spec.model import ModelSpec

_GROUP_SIZE = Annotated[int, msgspec.Meta(ge=-1, le=2**31 - 1)]
_GPTQ_LAYOUT = {"bits", "group_size", "sym", "desc_act", "static_groups", "pack_dtype", "adapter"}
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_MODELOPT_BLOCKS = ("FP8_PB_WO", "fp8_pb_wo", "FP8_BLOCK_SCALES")  # all are FP8 in square blocks
# By packing_format. The first is the default.
_AUTO_ROUND_LAYOUTS: dict[str, Literal["gptq", "gptq_v2", "awq"]] = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}
_Section = dict[str, Any]
_Chosen = Callable[[str], bool]  # whether the module of this name is quantized


def packing_of(scheme: DeclaredQuantization, model: ModelSpec) -> Packing:
    """Refuses what the converter cannot unpack."""
    if scheme.method not in _METHODS:
        cause = f"{scheme.fields.where} declares {scheme.method}, and only {', '.join(_METHODS)} are unpacked"
        raise Unconvertible(Problem(cause, (), GIVE_UNQUANTIZED))
    try:
        # auto-round records here the rotations that its own kernels apply to activations, whatever the format.
        scheme.fields.require(rotation_config={}, spinquant_config={})
        packing, chosen = _METHODS[scheme.method](scheme.fields)
    except Unconvertible as refusal:
        raise Unconvertible(Problem(refusal.problems[0].removesuffix("."), (), GIVE_UNQUANTIZED)) from None
    shapes, sources = part_shapes(model), tensor_sources(model, FAMILIES[model.family].naming(model))
    kept = (*ALWAYS_FLOATS, *["head"] * model.tied_head)
    matrices = {
        part: chosen(
            sources[part._replace(expert=0 if expert_count(model, part) else None)].name.removesuffix(".weight")
        )
        for part, shape in shapes.items()
        if part.kind == "weight" and len(shape) > 1 and part.module not in kept
    }
    modules = sorted({part.module for part, packed in matrices.items() if packed})
    if packing.format == "mxfp4" and not modules:
        raise Refused(
            f"{scheme.fields.where} declares mxfp4, which is a format of gpt-oss's experts, and this is a "
            f"{model.family} model. Give the unquantized model; if this is it, remove quantization_config."
        )
    but = [f"{part.layer}.{part.module}" for part, packed in matrices.items() if part.module in modules and not packed]
    return replace(packing, modules=tuple(modules), but=tuple(but))


def _gptq(fields: Fields) -> tuple[Packing, _Chosen]:
    fields.require(is_marlin_format=False, pack_dtype="int32")
    layout = _one_of(fields, "checkpoint_format" if "checkpoint_format" in fields.raw else "format", "gptq", "gptq_v2")
    size = _group_size(fields, "group_size")
    reordered = fields.flag("desc_act", False) and not fields.flag("static_groups", False) and size is not None
    bits = _one_of(fields, "bits", 4, 2, 3, 8)
    packing = Packing(layout, "int", bits, size, symmetric=fields.flag("sym", True), reordered=reordered)
    listed = tuple(name for names in fields.get("modules_in_block_to_quantize", list[list[str]], []) for name in names)
    head, left_out = fields.flag("lm_head", False), _left_out(fields)
    return packing, lambda name: (name.endswith(listed or "") if _in_layer(name) else head) and not left_out(name)


def _left_out(fields: Fields) -> _Chosen:
    """GPTQModel's `dynamic`. The first pattern that matches a module decides, and one after `-:` leaves it out."""
    rules = []
    for key, changes in fields.get("dynamic", dict[str, _Section | bool | None], {}).items():
        own = changes if isinstance(changes, dict) else {}
        excludes = key.startswith("-:")
        if not excludes and any(own[name] != fields.raw.get(name) for name in own.keys() & _GPTQ_LAYOUT):
            raise fields.unsupported("dynamic", "patterns that leave modules out, and one scheme for the rest")
        rules.append((_matcher([f"re:{key.removeprefix('-:' if excludes else '+:')}"], fields), excludes))
    return lambda name: next((excludes for matches, excludes in rules if matches(name)), False)


def _awq(fields: Fields) -> tuple[Packing, _Chosen]:
    """auto-round says `zero_point: false` of symmetric levels, and stores their zero points all the same."""
    _one_of(fields, "version", "gemm", "GEMM")
    older = "w_bit" in fields.raw
    bits, size = _one_of(fields, "w_bit" if older else "bits", 4), _group_size(fields, "q_" * older + "group_size")
    return Packing("awq", "int", bits, size, symmetric=False), _all_but(fields, "modules_to_not_convert")


def _auto_round(fields: Fields) -> tuple[Packing, _Chosen]:
    """auto-round's own format is GPTQ's or AWQ's tensors, under a config of its own."""
    fields.require(data_type="int")
    symmetric = fields.flag("sym", True)
    if not symmetric and not fields.get("packing_format", str, None):
        raise Unconvertible(f"{fields.where} has no packing_format, which says how its zero points are stored.")
    layout = _AUTO_ROUND_LAYOUTS[_one_of(fields, "packing_format", *_AUTO_ROUND_LAYOUTS)]
    widths = (4,) if layout == "awq" else (4, 2, 3, 8)
    bits, size = _one_of(fields, "bits", *widths), _group_size(fields, "group_size")
    packing = Packing(layout, "int", bits, size, symmetric=symmetric and layout != "awq")

    scheme = {"data_type": "int", "bits": bits, "group_size": size or -1, "sym": symmetric}
    floats, quantized = [], []
    for name, own in fields.get("extra_config", dict[str, _Section], {}).items():
        if Fields(own, fields.where).size("bits", bits) >= 16:
            floats.append(f"re:.*(?:{name})")
        elif differing := [key for key, value in scheme.items() if own.get(key) not in (None, value)]:
            key = differing[0]
            raise Unconvertible(
                f"{fields.where} mixes schemes: extra_config gives {name} {key}={own[key]}, and the rest have "
                f"{scheme[key]}. Only one scheme for all the weights is supported."
            )
        else:
            quantized.append(name)
    left_out = _matcher(floats, fields)
    return packing, lambda name: (_in_layer(name) or name in quantized) and not left_out(name)


def _fp8(fields: Fields) -> tuple[Packing, _Chosen]:
    fields.require(fmt="e4m3")
    rows, columns = fields.get("weight_block_size", tuple[Positive, Positive], (1, None))
    chosen = _all_but(fields, "modules_to_not_convert", "ignored_layers")
    return Packing("fp8", "float", 8, columns, group_rows=rows), chosen


def _modelopt(fields: Fields) -> tuple[Packing, _Chosen]:
    chosen = _all_but(fields, "exclude_modules", "ignore")
    if _one_of(fields, "quant_algo", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", *_MODELOPT_BLOCKS) in _MODELOPT_BLOCKS:
        size = fields.size("group_size", 128)
        return Packing("fp8", "float", 8, size, group_rows=size), chosen
    return Packing("fp8", "float", 8, None), chosen


def _mxfp4(fields: Fields) -> tuple[Packing, _Chosen]:
    """Twice each of its values is a whole number, so it is read as 8-bit integers, with no loss."""
    return Packing("mxfp4", "int", 8, 32), lambda name: name.endswith((".experts.gate_up_proj", ".experts.down_proj"))


def _compressed_tensors(fields: Fields) -> tuple[Packing, _Chosen]:
    fields.require(transform_config={})
    Fields(fields.get("sparsity_config", _Section, {}), f"sparsity_config of {fields.where}").require(format="dense")
    if fields.raw.get("format") == "dense":
        raise Unconvertible(
            f"{fields.where} declares quantized weights, but they were saved as floats (format: dense). "
            "Only folders saved with save_compressed=True are read."
        )
    _one_of(fields, "format", *_COMPRESSED_FORMATS, "mixed-precision")
    _one_of(fields, "quantization_status", "compressed", "frozen")
    groups = weight_groups(fields)
    for group in groups.values():
        _one_of(group, "format", *_COMPRESSED_FORMATS)
    packings = {name: _weights_of(group.section("weights")) for name, group in groups.items()}
    if len(set(packings.values())) > 1:
        schemes = ", ".join(f"{name} is {_described(packing)}" for name, packing in packings.items())
        raise Unconvertible(
            f"{fields.where} mixes schemes in its config_groups: {schemes}. "
            "Only one scheme for all the weights is supported."
        )
    targets = [target for group in groups.values() for target in group.get("targets", list[str], ["Linear"])]
    wanted, ignored = _matcher(targets, fields), _matcher(fields.get("ignore", list[str], []), fields)
    return next(iter(packings.values())), lambda name: ("Linear" in targets or wanted(name)) and not ignored(name)


def _described(packing: Packing) -> str:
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


def _weights_of(fields: Fields) -> Packing:
    number = _one_of(fields, "type", "int", "float")
    bits = _one_of(fields, "num_bits", *((8, 4) if number == "int" else (8,)))
    rows, columns = 1, None
    match _one_of(fields, "strategy", "tensor", "channel", "group", "block"):
        case "group":
            columns = fields.size("group_size")
        case "block":
            rows, columns = fields.get("block_structure", tuple[Positive, Positive])
    symmetric, reordered = fields.flag("symmetric", True), fields.raw.get("actorder") in ("group", "dynamic", True)
    if number == "float":
        fields.require(symmetric=True)
    return Packing("compressed-tensors", number, bits, columns, rows, symmetric, reordered)


_METHODS = {
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}


def _one_of(fields: Fields, name: str, *supported: Any) -> Any:
    """The first is the default."""
    if (value := fields.get(name, type(supported[0]), supported[0])) not in supported:
        raise fields.unsupported(name, ", ".join(map(str, supported)))
    return value


def _group_size(fields: Fields, name: str) -> int | None:
    size: int = fields.get(name, _GROUP_SIZE, 128)
    return size if size > 0 else None


def _in_layer(name: str) -> bool:
    return bool(re.search(r"\.\d+\.", name))


def _all_but(fields: Fields, *lists: str) -> _Chosen:
    """Every projection of every layer, but those listed by a run of their name's words, which may hold a `*`."""
    listed = [entry for name in lists for entry in fields.get(name, list[str], [])]
    patterns = [f"*.{entry}.*" for entry in listed if "*" in entry]
    plain = [f".{entry}." for entry in listed if "*" not in entry]

    def chosen(name: str) -> bool:
        words = f".{name}."
        left_out = any(each in words for each in plain) or any(fnmatchcase(words, each) for each in patterns)
        return _in_layer(name) and not left_out

    return chosen


def _matcher(entries: list[str], fields: Fields) -> _Chosen:
    """compressed-tensors gives whole names, or regular expressions after `re:`."""
    try:
        patterns = [re.compile(entry.removeprefix("re:")) for entry in entries if entry.startswith("re:")]
    except re.error as error:
        raise Refused(f"{fields.where} has a pattern that is not valid: {error}. Restore the published file.") from None
    names = set(entries)
    return lambda name: name in names or any(pattern.match(name) for pattern in patterns)
