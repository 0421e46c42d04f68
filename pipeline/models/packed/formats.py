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

# A publisher's scales for activations and the KV cache. Our engines do not use them.
ACTIVATION_SCALES = re.compile(r".*\.(input|output|q|k|v|kv|prob)_(scale|scale_ub|zero_point)")
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's eight outputs
_FLOAT_DTYPES = tuple(FLOAT_BYTES)

_LazyArray = Callable[[], Array]  # reads the array from its file when it is called


@dataclass(frozen=True)
class PackedTensor:
    """A published quantized matrix, in the place of its float tensor. Nothing is read until a method is called."""

    shape: Shape
    read: Callable[..., PackedMatrix]  # takes an expert's number, if the tensor holds all of a layer's experts
    groups: _LazyArray  # reads the quantization group of each input


def gather_packed_tensors(
    tensors: Mapping[str, StoredTensor], packing: Packing, shapes: Mapping[str, Shape], where: str
) -> dict[str, StoredTensor | PackedTensor]:
    """Returns the tensors, with each quantized module's tensors replaced by one PackedTensor under its weight's name.

    `shapes` has each matrix of the model, as [..., out, in]. AWQ's activation scales are dropped. Raises Refused unless
    those are all 1, and the tensors are as `packing` declares.
    """
    remaining = dict(tensors)
    packed: dict[str, PackedTensor] = {}
    for name, shape in shapes.items():
        tensor = _take_packed_tensor(_ModuleTensors(remaining, name.removesuffix("weight"), shape, packing, where))
        if tensor:
            packed[name] = tensor

    matrices = [tensor for tensor in packed.values() if len(tensor.shape) == 2]
    if matrices and packing.symmetric and packing.number == "int":
        # Reading checks the zero points against the config, and a wrong config shows in any one matrix.
        min(matrices, key=lambda tensor: math.prod(tensor.shape)).read()

    for name in [name for name in remaining if name.endswith(".act.scales")]:
        activation_scales = remaining.pop(name).read()
        if (activation_scales != 1).any():
            raise Refused(
                f"In {where}, AWQ has scaled the MLP's activations ({name}), which no backend applies. "
                "Give the model in GPTQ, or unquantized with dtype=int4."
            )
    return {**remaining, **packed}


class _ModuleTensors:
    """One module's tensors. A `take` method removes a tensor from the model's dict, and checks its type and shape."""

    def __init__(self, tensors: dict[str, StoredTensor], prefix: str, shape: Shape, packing: Packing, where: str):
        self._tensors = tensors
        self._prefix = prefix
        self._where = where
        self.packing = packing
        self.shape = shape
        self.outputs, self.inputs = shape[-2:]
        self.group_size = packing.group_size or self.inputs
        self.num_groups = math.ceil(self.inputs / self.group_size)

    def has(self, name: str) -> bool:
        return self._prefix + name in self._tensors

    def has_words(self, name: str) -> bool:
        """Returns whether the module has a tensor of this name that holds 32-bit words."""
        return self.has(name) and self._tensors[self._prefix + name].dtype == "int32"

    def take(self, name: str, dtypes: tuple[str, ...], *shapes: Shape) -> StoredTensor:
        """Removes and returns a tensor. Raises Refused unless it exists, with one of these types and shapes."""
        tensor = self._tensors.pop(self._prefix + name, None)
        if tensor is None:
            raise self._mismatch_error(name, "is missing")
        if tensor.dtype not in dtypes or tensor.shape not in shapes:
            fault = f"is {tensor.dtype} {list(tensor.shape)}, not {dtypes[0]} {list(shapes[0])}"
            raise self._mismatch_error(name, fault)
        return tensor

    def take_words(self, name: str, *shape: int) -> StoredTensor:
        """Removes and returns a tensor. Raises Refused unless it holds 32-bit words in this shape."""
        return self.take(name, ("int32",), shape)

    def num_words(self, num_values: int) -> int:
        """Returns how many 32-bit words so many packed values fill."""
        return math.ceil(num_values * self.packing.bits / 32)

    def take_groups(self, name: str = "g_idx") -> _LazyArray:
        """Returns a function that reads each input's quantization group from the tensor of this name.

        Without that tensor the inputs are grouped in order, unless the packing is reordered, which raises Refused.
        """
        if not self.has(name) and not self.packing.reordered:
            return lambda: np.arange(self.inputs, dtype=np.int32) // self.group_size
        groups = self.take(name, ("int32", "int64"), (self.inputs,))
        if not 0 <= groups.read().min() <= groups.read().max() < self.num_groups:
            raise self._mismatch_error(name, f"names a group that is not among the {self.num_groups}")
        return lambda: groups.read().astype(np.int32)

    def packed_tensor(self, unpack: Callable[[], tuple[Array, Array, Array]], groups: _LazyArray) -> PackedTensor:
        """Returns the module as a PackedTensor. `unpack` reads its levels, scales and zero points, each [out, ...]."""
        # Levels of 2 or 3 bits are held in 4, shifted so that the middle level stays the middle.
        shift = 2 ** (self.packing.width - 1) - 2 ** (self.packing.bits - 1)

        def read() -> PackedMatrix:
            levels, scales, zero_points = unpack()
            self._check_symmetry(zero_points)
            if shift:
                levels = levels + shift
                zero_points = zero_points + shift
            return PackedMatrix(levels, scales.astype(np.float32), zero_points, groups(), self.packing.width)

        return PackedTensor(self.shape, read, groups)

    def _check_symmetry(self, zero_points: Array) -> None:
        """Raises Refused if the config declares symmetric levels, but a zero point is not the middle level.

        Kernels and forecasts trust the config, and GPTQ under the wrong format's name would be one level off.
        """
        packing = self.packing
        middle = 2 ** (packing.bits - 1)
        if packing.number == "float" or not packing.symmetric or (zero_points == middle).all():
            return

        lowest = int(zero_points.min())
        highest = int(zero_points.max())
        if not packing.format.startswith("gptq"):
            correction = '"symmetric": false'
        elif packing.format == "gptq" and lowest == highest == middle + 1:
            correction = '"checkpoint_format": "gptq_v2"'
        elif packing.format == "gptq_v2" and lowest == highest == middle - 1:
            correction = '"checkpoint_format": "gptq"'
        else:
            correction = '"sym": false'

        found = str(lowest) if lowest == highest else f"from {lowest} to {highest}"
        raise Refused(
            f"In {self._where}, the zero points of {self._prefix.rstrip('.')} are {found}, but the config declares "
            f"symmetric levels, whose zero is {middle}. "
            f"If the weights are sound, its quantization must say {correction}."
        )

    def _mismatch_error(self, name: str, fault: str) -> Refused:
        """Returns the error for a tensor that is not as the quantization config declares."""
        mismatch = f"The weights are not quantized as their config declares. {MISMATCH_ADVICE}"
        return Refused(f"In {self._where}, {self._prefix}{name} {fault}. {mismatch}")


def _take_packed_tensor(module: _ModuleTensors) -> PackedTensor | None:
    """Returns the module as a PackedTensor, or None if it has no quantized tensors in the declared format."""
    layout = module.packing.format
    if len(module.shape) == 3:
        return _take_mxfp4(module) if layout == "mxfp4" and module.has("_blocks") else None
    if layout == "awq":
        return _take_awq(module) if module.has("qweight") else None
    if layout in ("gptq", "gptq_v2"):
        return _take_gptq(module) if module.has("qweight") else None
    if module.has("weight_packed"):
        return _take_pack_quantized(module)
    if module.has("weight_scale") or module.has("weight_scale_inv"):
        return _take_byte_per_weight(module)
    return None


def _unpack_words(words: Array, bits: int, count: int) -> Array:
    """Returns `count` values from each row of words. The first is in the lowest bits, and one may span two words."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return octets[:, :count]
    if bits == 4:
        return unpack_nibbles(octets)[:, :count]
    digits = np.unpackbits(octets, axis=1, count=count * bits, bitorder="little")
    values: Array = digits[:, ::bits]
    for place in range(1, bits):
        values = values + (digits[:, place::bits] << place)
    return values


def _take_gptq(module: _ModuleTensors) -> PackedTensor:
    """Returns a GPTQ matrix, whose words run along the inputs."""
    bits = module.packing.bits
    outputs, inputs = module.shape
    levels = module.take_words("qweight", module.num_words(inputs), outputs)
    zeros = module.take_words("qzeros", module.num_groups, module.num_words(outputs))
    scales = module.take("scales", _FLOAT_DTYPES, (module.num_groups, outputs))

    def unpack() -> tuple[Array, Array, Array]:
        zero_points = _unpack_words(zeros.read(), bits, outputs)
        if module.packing.format == "gptq":  # the first format stores one less, so that 0 wraps round to the top
            zero_points = (zero_points + 1) & (2**bits - 1)
        return _unpack_words(levels.read().T, bits, inputs), scales.read().T, zero_points.T

    return module.packed_tensor(unpack, module.take_groups())


def _take_awq(module: _ModuleTensors) -> PackedTensor:
    """Returns an AWQ matrix, whose words run along the outputs, in AWQ's own order."""
    outputs, inputs = module.shape
    levels = module.take_words("qweight", inputs, module.num_words(outputs))
    zeros = module.take_words("qzeros", module.num_groups, module.num_words(outputs))
    scales = module.take("scales", _FLOAT_DTYPES, (module.num_groups, outputs))

    def rows_by_output(tensor: StoredTensor) -> Array:
        """Returns the 4-bit values of levels or zero points, with a row for each output."""
        rows, words = tensor.shape
        by_word: Array = _unpack_words(tensor.read(), 4, 8 * words).reshape(rows, words, 8)[..., _AWQ_ORDER]
        return by_word.reshape(rows, -1)[:, :outputs].T

    def unpack() -> tuple[Array, Array, Array]:
        return rows_by_output(levels), scales.read().T, rows_by_output(zeros)

    return module.packed_tensor(unpack, module.take_groups())


def _take_pack_quantized(module: _ModuleTensors) -> PackedTensor:
    """Returns a matrix in compressed-tensors' `pack-quantized` format."""
    outputs, inputs = module.shape
    levels = module.take_words("weight_packed", outputs, module.num_words(inputs))
    read_scales = _take_per_group(module, "weight_scale")
    if module.has("weight_shape"):
        module.take("weight_shape", ("int64", "int32"), (2,))
    read_zero_points = _take_zero_points(module)

    def unpack() -> tuple[Array, Array, Array]:
        return _unpack_words(levels.read(), module.packing.bits, inputs), read_scales(), read_zero_points()

    return module.packed_tensor(unpack, module.take_groups("weight_g_idx"))


def _take_byte_per_weight(module: _ModuleTensors) -> PackedTensor:
    """Returns a matrix that is stored as int8 or FP8 values, beside their scales."""
    is_integer = module.packing.number == "int"
    stored = module.take("weight", ("int8" if is_integer else FP8,), module.shape)
    scale_name = "weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale"  # either one multiplies
    read_scales = _take_per_group(module, scale_name)
    read_zero_points = _take_zero_points(module)

    def unpack() -> tuple[Array, Array, Array]:
        levels = stored.read()
        if is_integer:
            levels = _to_unsigned(levels, module.packing.bits)
        return levels, read_scales(), read_zero_points()

    return module.packed_tensor(unpack, module.take_groups("weight_g_idx"))


def _take_mxfp4(module: _ModuleTensors) -> PackedTensor:
    """Returns all of a layer's MXFP4 experts. A scale is a power of two, given by its exponent plus 127."""
    scales_shape = (*module.shape[:2], module.num_groups)
    codes = module.take("_blocks", ("uint8",), (*scales_shape, 16))
    exponents = module.take("_scales", ("uint8",), scales_shape)
    groups = module.take_groups()

    def read(expert: int) -> PackedMatrix:
        # The levels are twice the FP4 values, so the scales are halved.
        levels = FP4_LEVELS[unpack_nibbles(codes.read()[expert].reshape(module.outputs, -1))]
        scales = np.ldexp(np.float32(0.5), exponents.read()[expert].astype(np.int32) - 127)
        return PackedMatrix(levels, scales, np.full(scales.shape, 128, np.uint8), groups(), bits=8)

    return PackedTensor(module.shape, read, groups)


def _to_unsigned(signed: Array, bits: int) -> Array:
    """Returns signed levels as uint8, plus the middle level: -8 to 7 become 0 to 15 in 4 bits."""
    return signed.astype(np.int8).view(np.uint8) + np.uint8(2 ** (bits - 1))


def _take_per_group(module: _ModuleTensors, name: str, dtypes: tuple[str, ...] = _FLOAT_DTYPES) -> _LazyArray:
    """Returns a function that reads a tensor as [out, groups], repeating any value that several rows share."""
    num_groups = module.num_groups
    num_blocks = math.ceil(module.outputs / module.packing.group_rows)
    shapes: list[Shape] = [(num_blocks, num_groups), (num_blocks, 1, num_groups, 1)]  # the second is Model Optimizer's
    if num_groups == 1:
        shapes += [(num_blocks,), (1, 1), (1,), ()]
    tensor = module.take(name, dtypes, *shapes)

    def read() -> Array:
        values = np.broadcast_to(tensor.read().reshape(-1, num_groups), (num_blocks, num_groups))
        return values.repeat(module.packing.group_rows, axis=0)[: module.outputs]

    return read


def _take_zero_points(module: _ModuleTensors) -> _LazyArray:
    """Returns a function that gives a module's zero points as [out, groups], whether they are stored or implied."""
    packing = module.packing
    name = "weight_zero_point"
    shape = (module.outputs, module.num_groups)

    if packing.number == "float":
        if module.has(name):  # some releases saved a tensor of zeros, which is dropped
            _take_per_group(module, name, (FP8, *_FLOAT_DTYPES))
        return partial(np.zeros, shape, np.uint8)
    if packing.symmetric and not module.has(name):
        return partial(np.full, shape, 2 ** (packing.bits - 1), np.uint8)
    if module.has_words(name):
        words = module.take_words(name, module.num_words(module.outputs), module.num_groups)
        return lambda: _unpack_words(words.read().T, packing.bits, module.outputs).T
    read_signed = _take_per_group(module, name, ("int8",))
    return lambda: _to_unsigned(read_signed(), packing.bits)
