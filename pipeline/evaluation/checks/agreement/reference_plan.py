"""Decides whether the reference can run for a model, and how it is loaded."""

from importlib.metadata import version
from importlib.util import find_spec
from typing import NamedTuple

from pipeline.config import Config
from pipeline.errors import Refused
from pipeline.evaluation.check import CheckPlanContext
from pipeline.evaluation.checks.agreement.memory import ReferencePlacement, place_reference
from pipeline.evaluation.reference.architectures import find_model_class, loads_by_layer
from pipeline.models.packed.config import DeclaredQuantization
from pipeline.models.packed.schemes import is_known_scheme
from pipeline.models.published import open_source
from pipeline.models.resolve import Model
from pipeline.requests.validator import check_scoring
from pipeline.spec.artifacts import RANDOM_WEIGHTS, UNAVAILABLE_WEIGHTS, EngineSpec

# The methods that transformers 5 can dequantize as it loads, with the package that it needs for each.
_UNPACKING_PACKAGES = {"compressed-tensors": "compressed_tensors", "mxfp8": "accelerate"}


class ReferenceLoader(NamedTuple):
    """How the reference's model is made. By default it is loaded as one of our families."""

    model_class: str | None = None  # transformers' class for any other model
    transformers_unpacks: bool = False  # the weights are quantized in a way that our dequantizer does not read

    @property
    def allows_by_layer(self) -> bool:
        """Returns whether the model can be loaded one layer at a time."""
        if self.transformers_unpacks:
            return False
        return self.model_class is None or loads_by_layer(self.model_class)


def plan_reference(planning: CheckPlanContext, *, rounded: bool) -> tuple[ReferenceLoader, ReferencePlacement]:
    """Returns how the reference will be loaded, and where it will run. Raises Refused if agreement cannot be checked.

    Pass `rounded` if its weights will be quantized as the engine's are.
    """
    settings = planning.settings
    prompts = planning.prompts[: settings.max_prompts]
    max_prompt_len = max((len(prompt.token_ids) for prompt in prompts), default=0)
    max_answer_len = min(settings.max_tokens, planning.config.settings.generation.max_new_tokens)
    check_scoring(max_prompt_len + max_answer_len, planning.engine)
    if planning.model.weights == RANDOM_WEIGHTS:
        raise Refused("Random weights have no reference. Drop model.weights=random to check agreement.")
    loader = _choose_loader(planning.model)
    _check_reference_can_load(planning.config, planning.model, planning.engine)

    window = planning.scoring_window if settings.text else 0  # the reference scores evaluate.text too
    placement = place_reference(
        planning.model,
        max_prompt_len + settings.max_tokens,
        window,
        untied=rounded,
        gpu=planning.gpu if settings.reference_device == "auto" else None,
        allow_by_layer=loader.allows_by_layer,
    )
    return loader, placement


def _choose_loader(model: Model) -> ReferenceLoader:
    """Returns the loader for a model. Raises Refused if transformers lacks its architecture, or cannot unpack it."""
    scheme = None if model.packing else model.scheme
    if not (model.outlined or scheme):
        return ReferenceLoader()

    architecture = model.outlined or model.spec.family
    model_class = find_model_class(architecture)
    if not model_class:
        raise Refused(
            f"transformers {version('transformers')} has no {architecture}, and the reference never runs a model's "
            "own code. A later release may have it."
        )
    if not scheme or (model.outlined and is_known_scheme(scheme)):
        return ReferenceLoader(model_class)
    _check_transformers_unpacks(scheme)
    return ReferenceLoader(model_class, transformers_unpacks=True)


def _check_transformers_unpacks(scheme: DeclaredQuantization) -> None:
    """Raises Refused unless transformers, with the installed packages, can dequantize weights of this scheme."""
    cause = f"The weights are {scheme.algo} as published, which the reference cannot unpack"
    package = _UNPACKING_PACKAGES.get(scheme.method)
    if not package or version("transformers").startswith("4."):
        raise Refused(f"{cause}.")
    if not _is_importable(package):
        raise Refused(f"{cause} without {package}: `pip install {package}`.")


def _check_reference_can_load(config: Config, model: Model, engine: EngineSpec) -> None:
    """Raises Refused if the reference lacks a package or the weights."""
    if config.settings.engine and model.weights == UNAVAILABLE_WEIGHTS:
        raise Refused("The engine does not say which weights it was built from. Give them as model.source.")

    packages = ["torch", "peft"] if model.adapter else ["torch"]
    missing = [name for name in packages if not _is_importable(name)]
    if missing:
        command = f"pip install {' '.join(missing)}"
        raise Refused(f"The reference needs {' and '.join(missing)}: `{command}` (the reference extra).")

    if config.settings.engine:
        try:
            open_source(model.source, engine.checkpoint)
        except Refused:
            raise Refused(
                f"The engine's weights are no longer at {model.source.name}. Give them as model.source."
            ) from None


def _is_importable(package: str) -> bool:
    try:
        return find_spec(package) is not None
    except (ImportError, ValueError):
        return False
