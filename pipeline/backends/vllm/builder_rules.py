"""The rules of a folder that we write for vLLM: which models can be written, and which devices have kernels for it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from pipeline.backends.vllm.compressed_tensors import is_quantized, is_usual_projection, uses_groups
from pipeline.config import Config
from pipeline.errors import Fix, Problem, Refused
from pipeline.models.adapter import open_adapter
from pipeline.models.families import FAMILIES
from pipeline.models.folder import Unavailable
from pipeline.models.hub import open_folder
from pipeline.models.inventory.headers import list_stored_tensors
from pipeline.models.named_adapter import NamedAdapter
from pipeline.models.resolve import Model
from pipeline.models.sizes import model_sizes
from pipeline.models.tensors import Shape
from pipeline.models.weights import read_tensors, strip_wrappers, weight_files
from pipeline.spec.artifacts import RANDOM_WEIGHTS, UNAVAILABLE_WEIGHTS, EngineSpec
from pipeline.spec.hardware import Device
from pipeline.spec.model import ModelSpec
from pipeline.spec.plan import Findings
from pipeline.spec.sizes import TensorSizes
from pipeline.text import join_first

_USUAL_GROUP_SIZE = 64
_GROUP_SIZES = (128, 64, 32)  # those of Marlin, which is vLLM's 4-bit kernel for every NVIDIA GPU
_INT8_MAX_SM = 90  # CUTLASS's int8 product was not carried on to Blackwell
_STACKED_BY_LISTING = re.compile(r".*\.experts\.\w+\.(weight|bias)")  # the files hold one tensor for each expert
_UNQUANTIZED: Fix = {"dtype.weights": "auto"}
_ELSEWHERE = "Or quantize it with llm-compressor, and give the result as model.source"


def default_group_size(model: ModelSpec) -> int:
    """Returns the group size for `dtype.group_size=auto`: the usual one if it divides the model, or else the least."""
    if any(width % _USUAL_GROUP_SIZE for width in _input_widths(model)):
        return _GROUP_SIZES[-1]
    return _USUAL_GROUP_SIZE


def _matrices(model: ModelSpec) -> list[TensorSizes]:
    """Returns the matrices of the model's layers, or none if their sizes are a guess."""
    sizes = model_sizes(model)
    if sizes.is_guess:
        return []
    return [tensor for layer in sizes.distinct_layers for tensor in layer.tensors if tensor.kind == "matrix"]


def _input_widths(model: ModelSpec) -> list[int]:
    return [matrix.columns for matrix in _matrices(model)]


def _dividing_group_size(widths: list[int]) -> int | None:
    """Returns the largest group size with a fast kernel that divides all the widths, or None if none does."""
    return next((size for size in _GROUP_SIZES if not any(width % size for width in widths)), None)


def check_build(config: Config, model: Model, engine: EngineSpec, findings: Findings) -> None:
    """Adds what stands in the way of writing the folder. What only quantizing needs is an obstacle, not a problem."""
    shapes = _stored_shapes(model) if model.outlined else {}
    if model.adapter and model.outlined:
        with findings.gather():
            _check_named_adapter(config, model, shapes)

    if not engine.quantization:
        return
    if engine.precision == "int8" and not config.is_recorded:  # a record states every setting
        unused = ["dtype.method"] if uses_groups(engine) else ["dtype.method", "dtype.group_size"]
        findings.notes += config.unused_setting_notes("on vLLM's int8", *unused)
    with findings.gather_obstacles("build"):
        if not model.outlined:
            _check_family(config, engine)
        elif shapes:
            check_tensors(shapes, engine)
        elif model.weights == RANDOM_WEIGHTS:
            cause = f"cannot be written: the layers of {model.outlined} are not known without its weight files"
            raise Refused(config.problem("dtype.weights", cause, _UNQUANTIZED))


def _stored_shapes(model: Model) -> dict[str, Shape]:
    """Returns the shape of each published tensor by name, from the headers, or {} if those are out of reach."""
    if model.weights in (RANDOM_WEIGHTS, UNAVAILABLE_WEIGHTS):
        return {}
    folder = open_folder(model.source.name, model.source.revision)
    files = weight_files(folder)
    if all(map(folder.is_local, files)):
        return {name: tensor.shape for name, tensor in strip_wrappers(read_tensors(folder, files), folder.name).items()}

    shapes = {}
    with suppress(Unavailable):  # the build checks again, once it has the files
        for tensor in list_stored_tensors(folder):
            if not _STACKED_BY_LISTING.fullmatch(tensor.name):
                shapes[tensor.name] = tensor.shape
                continue
            for expert in range(tensor.shape[0]):
                shapes[tensor.name.replace(".experts.", f".experts.{expert}.")] = tensor.shape[1:]
    return shapes


def _check_named_adapter(config: Config, model: Model, shapes: Mapping[str, Shape]) -> None:
    """Raises Refused unless the adapter can be merged into an architecture that no family describes."""
    if model.scheme:
        cause = "cannot be merged into weights that are already quantized, without rounding them twice"
        raise Refused(config.problem("model.adapter", cause, advice="Give the unquantized model as model.source"))
    if shapes:
        NamedAdapter(open_adapter(open_folder(str(model.source.adapter), model.source.adapter_revision)), shapes)


def _check_family(config: Config, engine: EngineSpec) -> None:
    """Raises Refused if compressed-tensors cannot hold the matrices of a model that a family describes."""
    model = engine.model
    naming = FAMILIES[model.family].naming(model)
    if naming.transposed or naming.transposed_experts:
        cause = f"cannot be written: compressed-tensors holds linear layers, and {model.family} stores them transposed"
        raise Refused(config.problem("dtype.weights", cause, _UNQUANTIZED, advice="backend=torch can quantize it"))
    _check_groups(engine, _input_widths(model))


def check_tensors(shapes: Mapping[str, Shape], engine: EngineSpec) -> None:
    """Raises Refused unless the names show, for each matrix of an unknown architecture, whether to quantize it."""
    matrices = _quantized_matrices(shapes)
    unknown = [name for name in matrices if not is_usual_projection(name.removesuffix(".weight"))]
    if unknown or not matrices:
        cause = f"cannot be written: the kind of layer is not known for {join_first(unknown or list(shapes))}"
        raise Refused(Problem(cause, [_UNQUANTIZED], _ELSEWHERE, key="dtype.weights", value=engine.precision))
    _check_groups(engine, [shape[1] for shape in matrices.values()])


def _quantized_matrices(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Returns the shapes of the tensors that have several dimensions, and are in no module that stays floats."""
    return {name: shape for name, shape in shapes.items() if len(shape) > 1 and is_quantized(name.rpartition(".")[0])}


def _check_groups(engine: EngineSpec, widths: list[int]) -> None:
    """Raises Refused if the engine has groups that do not divide these numbers of inputs."""
    assert engine.quantization
    group_size = engine.quantization.group_size
    uneven = [width for width in widths if width % group_size]
    if not (uneven and uses_groups(engine)):
        return
    other_size = _dividing_group_size(widths)
    fix: Fix = {"dtype.group_size": other_size} if other_size else {"dtype": "fp8"}
    cause = f"does not divide the {uneven[0]:,} inputs of a projection, and compressed-tensors has only whole groups"
    raise Refused(Problem(cause, [fix], key="dtype.group_size", value=group_size))


def split_problems(config: Config, engine: EngineSpec) -> Iterator[Problem]:
    """Yields a problem if `parallel.tp` would cut one of the groups that we quantize in two."""
    layout = engine.parallel
    if not (engine.quantization and uses_groups(engine)):
        return
    group_size = engine.quantization.group_size
    shares = []
    for matrix in _matrices(engine.model):
        is_split = matrix.column_split != "replicated" and not (matrix.per_expert and layout.ep > 1)
        if is_split and matrix.columns % group_size == 0:  # groups that fit no layout have a problem of their own
            shares.append(matrix.columns // layout.tp)
    uneven = [share for share in shares if share % group_size]
    if not uneven:
        return

    fixes: list[Fix] = [{"parallel.tp": 1, "parallel.pp": min(layout.world_size, engine.model.num_layers)}]
    other_size = _dividing_group_size([*shares, group_size])
    if other_size and not config.settings.engine:
        fixes.insert(0, {"dtype.group_size": other_size})
    cause = f"gives a rank {uneven[0]:,} inputs of a projection, which are not whole groups of {group_size}"
    yield config.problem("parallel.tp", cause, *fixes)


def needs_half_dtype(weights: str, device: Device) -> bool:
    """Returns whether vLLM's kernels for this `dtype.weights` take only 16-bit activations on the device."""
    return weights == "int4" or (weights != "auto" and device.is_gpu)


def kernel_problems(config: Config, engine: EngineSpec, device: Device) -> Iterator[Problem]:
    """Yields each reason why vLLM has no kernel for the quantized folder on this device."""
    assert engine.quantization
    if not device.is_gpu and model_sizes(engine.model).largest_mixture:
        cause = "cannot run on a CPU, where vLLM has no kernels for experts in that scheme"
        yield config.problem("dtype.weights", cause, _UNQUANTIZED, advice="`pipeline build` still writes the folder")
    elif uses_groups(engine):
        if device.is_gpu and engine.quantization.group_size not in _GROUP_SIZES:
            cause = "has no fast kernel in vLLM, whose Marlin takes groups of 32, 64 and 128"
            yield config.problem("dtype.group_size", cause, {"dtype.group_size": default_group_size(engine.model)})
    elif engine.precision == "int8" and (device.sm or 0) > _INT8_MAX_SM:
        cause = f"cannot run on {device.target}, for which vLLM has no int8 kernel"
        yield config.problem("dtype.weights", cause, {"dtype": "fp8"})
