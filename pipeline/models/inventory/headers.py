"""A model's tensors, from the headers of its safetensors files. No weights are read or downloaded."""

import re
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from pipeline.models.folder import Folder
from pipeline.models.inventory.formats import DeclaredFormats
from pipeline.models.inventory.listing import ListedTensor, stack_experts
from pipeline.models.weights import weight_files
from pipeline.spec.sizes import Storage
from pipeline.store import memo

_MAX_REQUESTS_AT_ONCE = 16
_TYPE_BITS = re.compile(r"\d+")  # as in BF16, F8_E4M3 and U8
# A quantized module's values, and what goes with them. gpt-oss joins the two names with an underscore.
_VALUES = re.compile(r"(.+)(\.weight|\.weight_packed|\.qweight|_blocks)")
_SCALES = re.compile(
    r"(.+?)(\.(weight_scale\w*|weight_global_scale|weight_zero_point|scales?|qzeros|SCB|weight\.\w*absmax)|_scales)"
)
_BOOKKEEPING = re.compile(
    r".*\.(g_idx|weight_(g_idx|shape|format)|(input|activation|pre_quant|[qkv]|kv)_(global_)?(scale|zero_point)"
    r"|weight\.(\w*quant_map|quant_state\..*)|inv_freq|masked_bias|attn\.bias|attention\.bias)"
)


def list_stored_tensors(folder: Folder) -> list[ListedTensor]:
    """Returns the tensors as the files store them, or [] if the weights are not in safetensors files.

    What the hub says of a commit is remembered. Raises Refused if a file is missing, damaged or out of reach.
    """
    key = (folder.name, folder.commit)
    remembered = memo.recall("headers", key, list[ListedTensor]) if folder.commit else None
    if remembered:
        return remembered

    files = weight_files(folder)
    if not all(file.endswith(".safetensors") for file in files):
        return []
    pool = ThreadPoolExecutor(_MAX_REQUESTS_AT_ONCE)
    try:
        headers = list(pool.map(folder.tensor_types, files))
    finally:
        pool.shutdown(cancel_futures=True)  # after one failure, each other request would wait for its own timeout

    tensors = stack_experts(
        ListedTensor(name, shape, dtype) for header in headers for name, (dtype, shape) in header.items()
    )
    if folder.commit:
        memo.remember("headers", key, tensors)
    return tensors


def unpack(stored: list[ListedTensor], formats: DeclaredFormats) -> list[ListedTensor]:
    """Returns the tensors as the unquantized model has them. A quantized module's scales go into its `storage`."""
    quantized = {}
    for tensor in stored:
        values = _VALUES.fullmatch(tensor.name)
        if values and _is_quantized(tensor):
            quantized[values[1]] = tensor

    scale_bits = dict.fromkeys(quantized, 0)
    floats = []
    for tensor in stored:
        scales = _SCALES.fullmatch(tensor.name)
        if scales and scales[1] in quantized:
            scale_bits[scales[1]] += _stored_bits(tensor)
        elif not _is_quantized(tensor) and not _BOOKKEEPING.fullmatch(tensor.name):
            floats.append(tensor)

    for tensor in stored:  # Llama 4's stacks of experts, which have no ".weight"
        if tensor.dtype.startswith("F8") and "experts." in tensor.name and tensor.name.endswith("_proj"):
            floats.append(replace(tensor, storage=Storage("fp8", 8)))
    return floats + [_unpacked(module, values, scale_bits[module], formats) for module, values in quantized.items()]


def _is_quantized(tensor: ListedTensor) -> bool:
    return tensor.dtype not in ("BF16", "F16", "F32", "F64")


def _type_bits(tensor: ListedTensor) -> int:
    """Returns the bits of one of the tensor's elements. Only BOOL has no number in its name."""
    number = _TYPE_BITS.search(tensor.dtype)
    return int(number[0]) if number else 8


def _stored_bits(tensor: ListedTensor) -> int:
    return tensor.weights * _type_bits(tensor)


def _unpacked(module: str, values: ListedTensor, scale_bits: int, formats: DeclaredFormats) -> ListedTensor:
    """Returns a quantized module's matrix, with one element for each weight."""
    weight_format = formats.of_quantized(module)
    precision = "int8"
    value_bits = _type_bits(values)
    if values.dtype.startswith("F8"):
        precision = "fp8"
    elif weight_format:
        precision = weight_format.precision
        value_bits = weight_format.bits

    shape = list(values.shape) or [1]
    if values.name.endswith("_blocks"):
        shape[-2:] = [shape[-2] * shape[-1]]
    # GPTQ packs the other axis, but a rank's share is in proportion along either.
    shape[-1] = shape[-1] * _type_bits(values) // value_bits
    matrix = ListedTensor(f"{module}.weight", tuple(shape))
    bits = (_stored_bits(values) + scale_bits) / max(1, matrix.weights)
    return replace(matrix, storage=Storage(precision, round(bits, 4)))
