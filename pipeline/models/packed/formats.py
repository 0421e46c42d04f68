"""The tensors in which each tool stores a quantized matrix, and how they are unpacked."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from pipeline.errors import Refused
from pipeline.models.packed import MISMATCH_ADVICE
from pipeline.models.tensors import FLOAT_BYTES, FP8, Shape, StoredTensor
from pipeline.quant import unpack_nibbles
from pipeline.quant.packed import FP4_LEVELS, PackedMatrix
from pipeline.spec.artifacts import Packing
from pipeline.spec.base import Array

# A publisher's scales for activations and the KV cache. Our engines do not round those with them.
ACTIVATION_SCALES = re.compile(r".*\.(input|output|q|k|v|kv|prob)_(scale|scale_ub|zero_point)")
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight outputs in a word


@dataclass(frozen=True)
class PackedTensor:
    """Stands where the float tensor would."""

    shape: Shape
    read: Callable[..., PackedMatrix]  # of an expert's number, where the tensor holds them all
    groups: Callable[[], Array]


def gather(
    tensors: Mapping[str, StoredTensor], packing: Packing, shapes: Mapping[str, Shape], where: str
) -> dict[str, StoredTensor | PackedTensor]:
    """Puts one tensor in place of a quantized module's several. `shapes` has each matrix, as [..., out, in]."""
    rest = dict(tensors)
    found: dict[str, PackedTensor] = {}
    for name, shape in shapes.items():
        module = _Module(rest, name.removesuffix("weight"), shape, packing, where)
        if len(shape) == 3:
            unpacker = packing.format == "mxfp4" and module.has("_blocks") and _mxfp4
        elif packing.format in ("gptq", "gptq_v2", "awq"):
            unpacker = module.has("qweight") and (_awq if packing.format == "awq" else _gptq)
        else:
            scaled = module.has("weight_scale") or module.has("weight_scale_inv")
            unpacker = _compressed if module.has("weight_packed") else scaled and _unpacked
        if unpacker:
            found[name] = unpacker(module)
    if packing.symmetric and packing.number == "int" and (matrices := [t for t in found.values() if len(t.shape) == 2]):
        min(matrices, key=lambda tensor: math.prod(tensor.shape)).read()  # a wrong label shows in any one of them
    for name in [name for name in rest if name.endswith(".act.scales")]:
        if (rest.pop(name).read() != 1).any():
            raise Refused(
                f"In {where}, AWQ has scaled the MLP's activations ({name}), which no backend applies. "
                "Give the model in GPTQ, or unquantized with dtype=int4."
            )
    return {**rest, **found}


class _Module:
    """Takes a module's tensors from among the others, and holds each to the type and shape that is declared."""

    def __init__(self, tensors: dict[str, StoredTensor], prefix: str, shape: Shape, packing: Packing, where: str):
        self._tensors, self._prefix, self._where, self.packing = tensors, prefix, where, packing
        self.shape, (self.outputs, self.inputs) = shape, shape[-2:]
        self.group_size = packing.group_size or self.inputs
        self.group_count = -(-self.inputs // self.group_size)

    def has(self, name: str) -> bool:
        return self._prefix + name in self._tensors

    def holds_words(self, name: str) -> bool:
        return self.has(name) and self._tensors[self._prefix + name].dtype == "int32"

    def take(self, name: str, dtypes: tuple[str, ...], *shapes: Shape) -> StoredTensor:
        if (tensor := self._tensors.pop(self._prefix + name, None)) is None:
            raise self._refusal(name, "is missing")
        if tensor.dtype not in dtypes or tensor.shape not in shapes:
            raise self._refusal(name, f"is {tensor.dtype} {list(tensor.shape)}, not {dtypes[0]} {list(shapes[0])}")
        return tensor

    def words(self, name: str, *shape: int) -> StoredTensor:
        return self.take(name, ("int32",), shape)

    def words_for(self, values: int) -> int:
        return -(-values * self.packing.bits // 32)

    def groups(self, name: str = "g_idx") -> Callable[[], Array]:
        if not self.has(name) and not self.packing.reordered:
            return lambda: np.arange(self.inputs, dtype=np.int32) // self.group_size
        groups = self.take(name, ("int32", "int64"), (self.inputs,))
        if not 0 <= groups.read().min() <= groups.read().max() < self.group_count:
            raise self._refusal(name, f"names a group that is not among the {self.group_count}")
        return lambda: groups.read().astype(np.int32)

    def tensor(self, unpack: Callable[[], tuple[Array, Array, Array]], groups: Callable[[], Array]) -> PackedTensor:
        def read() -> PackedMatrix:
            levels, scales, zero_points = unpack()
            self._check_centred(zero_points)
            if shift := 2 ** (self.packing.width - 1) - 2 ** (self.packing.bits - 1):  # the middle stays the middle
                levels, zero_points = levels + shift, zero_points + shift
            return PackedMatrix(levels, scales.astype(np.float32), zero_points, groups(), self.packing.width)

        return PackedTensor(self.shape, read, groups)

    def _check_centred(self, zero_points: Array) -> None:
        """Kernels and forecasts go by the label, and GPTQ under the wrong format's name would be one level off."""
        packing, middle = self.packing, 2 ** (self.packing.bits - 1)
        if packing.number == "float" or not packing.symmetric or (zero_points == middle).all():
            return
        low, high = int(zero_points.min()), int(zero_points.max())
        other, misread = ("gptq_v2", middle + 1) if packing.format == "gptq" else ("gptq", middle - 1)
        if not packing.format.startswith("gptq"):
            mend = '"symmetric": false'
        else:
            mend = f'"checkpoint_format": "{other}"' if low == high == misread else '"sym": false'
        found = str(low) if low == high else f"from {low} to {high}"
        raise Refused(
            f"In {self._where}, the zero points of {self._prefix.rstrip('.')} are {found}, but the config declares "
            f"symmetric levels, whose zero is {middle}. If the weights are sound, its quantization must say {mend}."
        )

    def _refusal(self, name: str, fault: str) -> Refused:
        mismatch = f"The weights are not quantized as their config declares. {MISMATCH_ADVICE}"
        return Refused(f"In {self._where}, {self._prefix}{name} {fault}. {mismatch}")


def _values(words: Array, bits: int, count: int) -> Array:
    """The values in each row of words. The first is in the lowest bits, and one may straddle two words."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return octets[:, :count]
    if bits == 4:
        return unpack_nibbles(octets)[:, :count]
    digits = np.unpackbits(octets, axis=1, count=count * bits, bitorder="little")
    values: Array = sum((digits[:, place::bits] << place for place in range(1, bits)), digits[:, ::bits])
    return values


def _gptq(module: _Module) -> PackedTensor:
    bits, (outputs, inputs) = module.packing.bits, module.shape
    levels = module.words("qweight", module.words_for(inputs), outputs)
    zeros = module.words("qzeros", module.group_count, module.words_for(outputs))
    scales = module.take("scales", tuple(FLOAT_BYTES), (module.group_count, outputs))

    def unpack() -> tuple[Array, Array, Array]:
        # The first format stores one less, so that 0 wraps round to the top.
        zero_points = (_values(zeros.read(), bits, outputs) + (module.packing.format == "gptq")) & (2**bits - 1)
        return _values(levels.read().T, bits, inputs), scales.read().T, zero_points.T

    return module.tensor(unpack, module.groups())


def _awq(module: _Module) -> PackedTensor:
    outputs, inputs = module.shape
    levels = module.words("qweight", inputs, module.words_for(outputs))
    zeros = module.words("qzeros", module.group_count, module.words_for(outputs))
    scales = module.take("scales", tuple(FLOAT_BYTES), (module.group_count, outputs))

    def by_output(tensor: StoredTensor) -> Array:
        rows, words = tensor.shape
        values: Array = _values(tensor.read(), 4, 8 * words).reshape(rows, words, 8)[..., _AWQ_PLACES]
        return values.reshape(rows, -1)[:, :outputs].T

    return module.tensor(lambda: (by_output(levels), scales.read().T, by_output(zeros)), module.groups())


def _compressed(module: _Module) -> PackedTensor:
    """compressed-tensors' `pack-quantized`."""
    bits, (outputs, inputs) = module.packing.bits, module.shape
    levels, scales = module.words("weight_packed", outputs, module.words_for(inputs)), _by_group(module, "weight_scale")
    if module.has("weight_shape"):
        module.take("weight_shape", ("int64", "int32"), (2,))
    zeros = _zero_points(module)
    return module.tensor(
        lambda: (_values(levels.read(), bits, inputs), scales(), zeros()), module.groups("weight_g_idx")
    )


def _unpacked(module: _Module) -> PackedTensor:
    """A byte for each weight. `weight_scale_inv` multiplies too, despite its name."""
    integers = module.packing.number == "int"
    levels = module.take("weight", ("int8" if integers else FP8,), module.shape)
    scales = _by_group(module, "weight_scale" + "_inv" * module.has("weight_scale_inv"))
    zeros, unsigned = _zero_points(module), partial(_unsigned, module.packing.bits)
    groups = module.groups("weight_g_idx")
    return module.tensor(lambda: (unsigned(levels.read()) if integers else levels.read(), scales(), zeros()), groups)


def _mxfp4(module: _Module) -> PackedTensor:
    """All of a layer's experts. A scale is a power of two, given by its exponent plus 127."""
    by_group = (*module.shape[:2], module.group_count)
    codes, exponents = module.take("_blocks", ("uint8",), (*by_group, 16)), module.take("_scales", ("uint8",), by_group)
    groups = module.groups()

    def read(expert: int) -> PackedMatrix:
        levels = FP4_LEVELS[unpack_nibbles(codes.read()[expert].reshape(module.outputs, -1))]
        halved = np.ldexp(np.float32(0.5), exponents.read()[expert].astype(np.int32) - 127)
        return PackedMatrix(levels, halved, np.full(halved.shape, 128, np.uint8), groups(), 8)

    return PackedTensor(module.shape, read, groups)


def _unsigned(bits: int, signed: Array) -> Array:
    return signed.astype(np.int8).view(np.uint8) + np.uint8(2 ** (bits - 1))


def _by_group(module: _Module, name: str, dtypes: tuple[str, ...] = tuple(FLOAT_BYTES)) -> Callable[[], Array]:
    """[out, groups], from a tensor that may have one value for a block of rows, or one for all."""
    rows, count = -(-module.outputs // module.packing.group_rows), module.group_count
    shapes: list[Shape] = [(rows, count), (rows, 1, count, 1)]  # the second is Model Optimizer's, for blocks
    if count == 1:
        shapes += [(rows,), (1, 1), (1,), ()]
    tensor = module.take(name, dtypes, *shapes)

    def read() -> Array:
        values = np.broadcast_to(tensor.read().reshape(-1, count), (rows, count))
        return values.repeat(module.packing.group_rows, axis=0)[: module.outputs]

    return read


def _zero_points(module: _Module) -> Callable[[], Array]:
    packing, name = module.packing, "weight_zero_point"
    if packing.number == "float" or (packing.symmetric and not module.has(name)):
        if module.has(name):  # zeros, which some releases saved
            _by_group(module, name, (FP8, *FLOAT_BYTES))
        middle = 2 ** (packing.bits - 1) * (packing.number == "int")
        return partial(np.full, (module.outputs, module.group_count), middle, np.uint8)
    if module.holds_words(name):
        words = module.words(name, module.words_for(module.outputs), module.group_count)
        return lambda: _values(words.read().T, packing.bits, module.outputs).T
    signed = _by_group(module, name, ("int8",))
    return lambda: _unsigned(packing.bits, signed())
