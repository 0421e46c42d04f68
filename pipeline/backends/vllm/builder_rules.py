"""The rules of a folder that we write for vLLM: which models can be written, and which devices have kernels for it."""

import math
from collections.abc import Iterator, Mapping

from pipeline.backends.vllm.compressed_tensors import is_quantized, is_usual_projection, uses_groups
from pipeline.config import Config
from pipeline.errors import Fix, Problem, Refused
from pipeline.models.adapter import open_adapter
from pipeline.models.families import FAMILIES
from pipeline.models.hub import open_folder
from pipeline.models.named_adapter import NamedAdapter
from pipeline.models.resolve import Model
from pipeline.models.tensors import Shape
from pipeline.models.weights import read_tensors, strip_wrappers, weight_files
from pipeline.spec.artifacts import RANDOM_WEIGHTS, UNAVAILABLE_WEIGHTS, EngineSpec
from pipeline.spec.hardware import Device
from pipeline.spec.model import ModelSpec
from pipeline.spec.plan import Findings
from pipeline.text import join_first

USUAL_GROUP_SIZE = 64
_GROUP_SIZES = (128, 64, 32)  # those of Marlin, which is vLLM's 4-bit kernel for every NVIDIA GPU
_INT8_MAX_SM = 90  # CUTLASS's int8 product was not carried on to Blackwell
_UNQUANTIZED: Fix = {"dtype.weights": "auto"}
_ELSEWHERE = "Or quantize it with llm-compressor, and give the result as model.source"


def default_group_size(model: ModelSpec) -> int:
    """Returns the group size for `dtype.group_size=auto`: the usual one if it divides the model, or else the least."""
    if any(width % USUAL_GROUP_SIZE for width in _input_widths(model)):
        return _GROUP_SIZES[-1]
    return USUAL_GROUP_SIZE


def _input_widths(model: ModelSpec) -> list[int]:
    """Returns the numbers of inputs that the model's projections have."""
    widths = [model.hidden_size, model.num_heads * model.head_size, model.intermediate_size]
    if model.experts and model.experts.dense_layers:
        widths.append(model.experts.dense_size)
    return widths


def check_build(config: Config, model: Model, engine: EngineSpec, findings: Findings) -> None:
    """Adds what stands in the way of writing the folder. What only quantizing needs is an obstacle, not a problem."""
    shapes = _stored_shapes(model) if model.outlined else None
    if model.adapter and model.outlined:
        with findings.gather():
            _check_named_adapter(config, model, shapes)

    if not engine.quantization:
        return
    if engine.precision == "int8":
        unused = ["dtype.method"] if uses_groups(engine) else ["dtype.method", "dtype.group_size"]
        findings.notes += config.unused_setting_notes("on vLLM's int8", *unused)
    with findings.gather_obstacles("build"):
        if not model.outlined:
            _check_family(config, engine)
        elif shapes:
            check_tensors(shapes, engine)
            findings.notes += _float_share_notes(shapes)
        elif model.weights == RANDOM_WEIGHTS:
            cause = f"cannot be written: without its weights' files, nothing shows which layers {model.outlined} has"
            raise Refused(config.problem("dtype.weights", cause, _UNQUANTIZED))


def _stored_shapes(model: Model) -> dict[str, Shape] | None:
    """Returns the shape of each published tensor by name, or None if the headers are out of reach."""
    if model.weights in (RANDOM_WEIGHTS, UNAVAILABLE_WEIGHTS):
        return None
    folder = open_folder(model.source.name, model.source.revision)
    files = weight_files(folder)
    if not all(map(folder.is_local, files)):
        return None
    return {name: tensor.shape for name, tensor in strip_wrappers(read_tensors(folder, files), folder.name).items()}


def _check_named_adapter(config: Config, model: Model, shapes: Mapping[str, Shape] | None) -> None:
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
        cause = f"cannot be written: nothing here knows what kind of layer holds {join_first(unknown or list(shapes))}"
        raise Refused(Problem(cause, [_UNQUANTIZED], _ELSEWHERE, key="dtype.weights", value=engine.precision))
    _check_groups(engine, [shape[1] for shape in matrices.values()])


def _quantized_matrices(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Returns the shapes of the tensors that have several dimensions, and are in no module that stays floats."""
    return {name: shape for name, shape in shapes.items() if len(shape) > 1 and is_quantized(name.rpartition(".")[0])}


def _float_share_notes(shapes: Mapping[str, Shape]) -> list[str]:
    """Returns a note if linear attention stays in floats, since a forecast counts all of a layer as quantized."""
    num_floats = sum(math.prod(shape) for name, shape in shapes.items() if ".linear_attn." in name)
    if not num_floats:
        return []
    share = num_floats / sum(map(math.prod, shapes.values()))
    return [f"Linear attention is not quantized. It has {share:.0%} of the weights, which take more than is forecast."]


def _check_groups(engine: EngineSpec, widths: list[int]) -> None:
    """Raises Refused if the engine's groups do not divide these numbers of inputs."""
    problem = _group_problem(engine, widths, "inputs of a projection")
    if problem:
        raise Refused(problem)


def _group_problem(engine: EngineSpec, widths: list[int], unit: str) -> Problem | None:
    """Returns the problem if the engine has groups that do not divide one of the widths, or else None."""
    quantization = engine.quantization
    if not (quantization and uses_groups(engine)):
        return None
    uneven = [width for width in widths if width % quantization.group_size]
    if not uneven:
        return None
    sizes = [size for size in _GROUP_SIZES if not any(width % size for width in widths)]
    fix: Fix = {"dtype.group_size": sizes[0]} if sizes else {"dtype": "fp8"}
    cause = f"does not divide the {uneven[0]:,} {unit}, and compressed-tensors has only whole groups"
    return Problem(cause, [fix], key="dtype.group_size", value=quantization.group_size)


def split_problem(engine: EngineSpec) -> Problem | None:
    """Returns the problem if tp would cut a group in two, or else None."""
    model = engine.model
    layout = engine.parallel
    assert engine.quantization
    if layout.tp == 1 or _group_problem(engine, _input_widths(model), ""):
        return None
    widths = [model.num_heads * model.head_size]  # only the last projection of a block is split by its inputs
    if not (model.experts and layout.ep > 1):
        widths.append(model.intermediate_size)
    if model.experts and model.experts.dense_layers:
        widths.append(model.experts.dense_size)

    problem = _group_problem(engine, [width // layout.tp for width in widths], f"inputs of one of {layout.tp} ranks")
    if not problem:
        return None
    return problem._replace(fixes=[*problem.fixes, {"parallel.tp": 1, "parallel.pp": layout.world_size}])


def kernel_problems(config: Config, engine: EngineSpec, device: Device) -> Iterator[Problem]:
    """Yields each reason why vLLM has no kernel for the quantized folder on this device."""
    assert engine.quantization
    if not device.is_gpu and engine.model.experts:
        cause = "cannot run on a CPU, where vLLM has no kernels for experts in that scheme"
        yield config.problem("dtype.weights", cause, _UNQUANTIZED, advice="`pipeline build` still writes the folder")
    elif uses_groups(engine):
        if device.is_gpu and engine.quantization.group_size not in _GROUP_SIZES:
            cause = "has no fast kernel in vLLM, whose Marlin takes groups of 32, 64 and 128"
            yield config.problem("dtype.group_size", cause, {"dtype.group_size": default_group_size(engine.model)})
        if engine.checkpoint.dtype == "float32":
            cause = f"is needed in 16 bits by vLLM's {engine.precision} kernels, and is float32 here"
            yield config.problem("dtype.compute", cause, {"dtype.compute": "bfloat16"})
    elif engine.precision == "int8" and (device.sm or 0) > _INT8_MAX_SM:
        cause = f"cannot run on {device.target}, for which vLLM has no int8 kernel"
        yield config.problem("dtype.weights", cause, {"dtype": "fp8"})
