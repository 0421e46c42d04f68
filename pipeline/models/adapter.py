"""A LoRA adapter as PEFT saves it, and which parts of a model its modules change."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.errors import Refused
from pipeline.models.families import FAMILIES
from pipeline.models.fields import Fields
from pipeline.models.folder import Folder
from pipeline.models.lora import LORA_BIAS, TRAINED_ROWS, LoraModule
from pipeline.models.parts import EMBEDDING, HEAD, Part, TensorSource, tensor_sources
from pipeline.models.tensors import StoredTensor
from pipeline.models.weights import identity, read_tensors, strip_wrappers
from pipeline.spec.base import Array
from pipeline.spec.model import ModelSpec
from pipeline.text import join_first

ADAPTER_CONFIG = "adapter_config.json"

_ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# A tensor's name is its module's name, and then its role in that module.
_TENSOR_NAME = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\."
    r"(?P<role>lora_[AB]\.weight|lora_B\.bias|(?:base_layer\.)?\w+)"
)
MERGEABLE_ROLE = re.compile(
    r"lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector|trainable_tokens_delta"
    r"|(base_layer\.)?(weight|bias)"
)
_TRAINING_ONLY = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
# These rewrite the base model's weights as well, so the adapter alone is not the whole change.
_REWRITING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
# The parameters of transformers' stacked experts, in the order in which PEFT wraps them.
_EXPERT_PARAMETERS = ("gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias")
MERGE_WITH_PEFT = "Merge it with PEFT's merge_and_unload, and give the result as model.source."


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter's config and the headers of its tensors."""

    folder: Folder
    identity: str  # stands for the adapter in a cache key
    config: Fields
    modules: dict[str, LoraModule]  # by the name that transformers gave the module during training

    def vocab_size(self, model: ModelSpec) -> int:
        """Returns the size of the adapted vocabulary. An adapter that added tokens saves the longer embedding whole."""
        for naming in FAMILIES[model.family].naming(model).alternatives():
            embedding = self.modules.get(tensor_sources(model, naming)[EMBEDDING].name.removesuffix(".weight"))
            copy = embedding.saved_copy("weight") if embedding else None
            if copy:
                return copy.shape[0]
        return model.vocab_size


def open_adapter(folder: Folder) -> Adapter:
    """Returns the adapter in a folder that PEFT saved. Raises Refused if it is of a kind that cannot be merged."""
    weight_file = next((file for file in _ADAPTER_WEIGHT_FILES if file in folder.files), None)
    if weight_file is None or ADAPTER_CONFIG not in folder.files:
        raise Refused(
            f"{folder.name} lacks {ADAPTER_CONFIG} or adapter_model.safetensors. "
            "Give model.adapter a folder saved by PEFT."
        )

    config = Fields(folder.json(ADAPTER_CONFIG), str(folder.path / ADAPTER_CONFIG))
    config.require(peft_type="LORA", layer_replication=None, alora_invocation_tokens=None, use_qalora=False)
    config.require(arrow_config=None, kasa_config=None)  # one routes by the input, and one truncates the base
    if str(config.get("init_lora_weights", Any, "")).startswith(_REWRITING_INITS):
        raise config.unsupported("init_lora_weights", "an adapter converted to plain LoRA when it was saved")

    modules = {}
    for name, tensors in _tensors_by_module(folder, weight_file).items():
        module = _lora_module(name, tensors, config)
        modules[module.name] = module
    return Adapter(folder, identity(folder, [ADAPTER_CONFIG, weight_file]), config, modules)


def _tensors_by_module(folder: Folder, weight_file: str) -> dict[str, dict[str, StoredTensor]]:
    """Returns an adapter's tensors by their module's name, and then by their role, such as lora_A.weight.

    Tensors that only training uses are left out. Raises Refused for a name that has no such form.
    """
    by_module: dict[str, dict[str, StoredTensor]] = {}
    for name, tensor in strip_wrappers(read_tensors(folder, [weight_file]), folder.name).items():
        if _TRAINING_ONLY.search(name):
            continue
        plain_name = re.sub(r"\.(modules_to_save|token_adapter)\.", ".", name)
        plain_name = plain_name.replace(".original_module.", ".base_layer.")
        match = _TENSOR_NAME.fullmatch(plain_name)
        if not match or "lora_" in match["module"]:
            raise Refused(f"The adapter {folder.name} holds {name}, which cannot be merged. {MERGE_WITH_PEFT}")
        by_module.setdefault(match["module"], {})[match["role"]] = tensor
    return by_module


def _lora_module(name: str, tensors: dict[str, StoredTensor], config: Fields) -> LoraModule:
    """Returns these tensors as a LoraModule, named after the parameter if `target_parameters` chose one.

    PEFT saves no parameter's name. It wraps the module once for each parameter, so each earlier one is a `.base_layer`
    deeper.
    """
    owner = name.replace(".base_layer", "")
    targets = tuple(f".{target}" for target in config.get("target_parameters", list[str], []))
    own_parameters = _EXPERT_PARAMETERS if owner.endswith(".experts") else ("weight",)
    full_names = [f"{owner}.{parameter}" for parameter in reversed(own_parameters)]
    outermost_first = [full_name for full_name in full_names if f".{full_name}".endswith(targets)]

    depth = name.count(".base_layer")
    if "lora_A.weight" not in tensors or depth >= len(outermost_first):
        return LoraModule(name, tensors, config)
    parameter = outermost_first[depth]
    return LoraModule(parameter.removesuffix(".weight"), tensors, config, parameter)


class _LoraTarget(NamedTuple):
    """The adapter's module that changes one part of the model."""

    module: LoraModule
    source: TensorSource  # where the part was in the model that was trained

    @property
    def num_experts(self) -> int:
        """Returns how many experts the module's tensor stacks, or 1 if it is no stack."""
        return 1 if self.source.expert is None else self.source.shape[0]


class FittedAdapter:
    """An adapter matched to a model's parts. The constructor raises Refused, from the headers, if it does not fit.

    transformers renames and stacks tensors as it loads them, so the adapter's names need not be those in the base's
    files. Each is looked up under every naming that the family has.
    """

    def __init__(self, adapter: Adapter, model: ModelSpec, base_name: str) -> None:
        self._adapter = adapter
        self._base_name = base_name
        naming = FAMILIES[model.family].naming(model)

        self._targets: dict[Part, _LoraTarget] = {}
        for alternative in naming.alternatives():
            for part, source in tensor_sources(model, alternative).items():
                module = adapter.modules.get(source.name.removesuffix(f".{part.kind}"))
                if module:
                    self._targets.setdefault(part, _LoraTarget(module, source))
        self._outside_decoder = {  # the adapter's modules that the decoder does not read, such as a vision tower's
            _canonical_tower_name(name): module
            for name, module in adapter.modules.items()
            if naming.buffers.fullmatch(f"{name}.weight")
        }

        self._check_modules()
        if model.tied_head:
            self._share_trained_rows(tensor_sources(model, naming)[HEAD])

    def saved_copy(self, part: Part, *, shared_only: bool = False) -> StoredTensor | None:
        """Returns the adapter's own copy of the tensor that holds the part, or None. See `LoraModule.saved_copy`."""
        target = self._targets.get(part)
        return target.module.saved_copy(part.kind, shared_only=shared_only) if target else None

    def changes(self, part: Part) -> bool:
        """Returns whether the adapter has anything for this part."""
        return part in self._targets

    def merge(self, part: Part, array: Array) -> Array:
        """Returns the part's values with the adapter's change, or `array` itself if there is no change.

        If the adapter has a `saved_copy` of the part, `array` must have been read from that copy.
        """
        target = self._targets.get(part)
        if not target:
            return array
        module, source = target
        if part.kind == "bias":
            return module.merged_bias(array, source.rows)
        return module.merged_weight(
            array, source.rows, transposed=source.transposed, expert=source.expert or 0, num_experts=target.num_experts
        )

    def check_outside_decoder(self, tensors: dict[str, StoredTensor]) -> None:
        """Raises Refused unless all that the adapter changes outside the decoder can be merged into these tensors."""
        shapes = {_canonical_tower_name(name): tensor.shape for name, tensor in tensors.items()}
        misfits = []
        for name, module in self._outside_decoder.items():
            kinds = [role.removeprefix("base_layer.") for role in module.tensors if not role.startswith("lora_")]
            has_copied_tensors = all(f"{name}.{kind}" in shapes for kind in kinds)
            if not (has_copied_tensors and module.fits(shapes.get(f"{name}.weight", ()))):
                misfits.append(module.name)
        if misfits:
            raise self._unmergeable_error(misfits)

    def merge_outside_decoder(self, name: str, tensor: StoredTensor) -> Array:
        """Returns a tensor from outside the decoder, with the adapter's change."""
        module_name, _, kind = _canonical_tower_name(name).rpartition(".")
        module = self._outside_decoder.get(module_name)
        return module.merged_tensor(kind, tensor) if module else tensor.read()

    def _share_trained_rows(self, head_source: TensorSource) -> None:
        """Gives a tied head the embedding's trained rows. PEFT shares them so, and saves them once."""
        embedding = self._targets.get(EMBEDDING)
        if not embedding or TRAINED_ROWS not in embedding.module.tensors:
            return
        if HEAD in self._targets:
            head = self._targets[HEAD].module
        else:
            head = LoraModule(head_source.name.removesuffix(".weight"), {}, self._adapter.config)
        tensors = {TRAINED_ROWS: embedding.module.tensors[TRAINED_ROWS]} | head.tensors
        self._targets[HEAD] = _LoraTarget(replace(head, tensors=tensors, tied_to=embedding.module.name), head_source)

    def _check_modules(self) -> None:
        """Raises Refused unless each of the adapter's modules in the decoder can be merged into a part of the model."""
        targets: dict[str, dict[str, _LoraTarget]] = {}  # by the module's name, and then by "weight" or "bias"
        for part, target in self._targets.items():
            targets.setdefault(target.module.name, {})[part.kind] = target

        misfits = []
        for name, module in self._adapter.modules.items():
            if _canonical_tower_name(name) in self._outside_decoder:
                continue
            by_kind = targets.get(name, {})
            self._check_mergeable(module, by_kind)
            kinds = {"bias" if role.endswith("bias") else "weight" for role in module.tensors}
            if not all(kind in by_kind and self._fits(by_kind[kind], kind) for kind in kinds):
                misfits.append(name)
        if misfits:
            cause = f"The adapter {self._adapter.folder.name} does not fit this model at {join_first(misfits)}"
            raise Refused(f"{cause}. {self._misfit_advice()}")

    def _check_mergeable(self, module: LoraModule, targets_by_kind: dict[str, _LoraTarget]) -> None:
        """Raises Refused if the module has a tensor that cannot be merged, or adds a bias where the model has none."""
        name = module.name
        unknown = [f"{name}.{role}" for role in module.tensors if not MERGEABLE_ROLE.fullmatch(role)]
        if unknown:
            raise self._unmergeable_error(unknown)
        if name.endswith("_proj_bias"):
            raise self._unmergeable_error([name])
        if LORA_BIAS in module.tensors and "weight" in targets_by_kind and "bias" not in targets_by_kind:
            raise module.config.unsupported("lora_bias", f"a bias only on layers that have one, unlike {name}")

    def _fits(self, target: _LoraTarget, kind: str) -> bool:
        """Returns whether the module's tensors have the shapes that the part's weight, or its bias, calls for.

        Raises Refused for a stack of experts whose factors were saved transposed.
        """
        module, source = target
        copy = module.saved_copy(kind)
        if copy and copy.shape != source.shape:
            return False
        if kind == "bias":
            return True

        shape = source.matrix_shape[-2:]
        fits = module.fits(shape, transposed=source.transposed, num_experts=target.num_experts)
        if target.num_experts > 1 and module.fits(shape[::-1], num_experts=target.num_experts):
            self._check_orientation(source, is_square=fits)
        return fits

    def _check_orientation(self, source: TensorSource, *, is_square: bool) -> None:
        """Raises Refused if a stack of experts, whose factors fit with inputs and outputs swapped, was saved that way.

        Some releases of PEFT did that, and later ones cannot load what those saved. For a square matrix, only the
        release's number can tell.
        """
        version = self._adapter.config.get("peft_version", str, "")
        was_swapped = version == "0.19.0" or (version in ("0.18.0", "0.18.1") and not source.transposed)
        if was_swapped or not is_square:
            raise Refused(
                f"The adapter {self._adapter.folder.name} has the factors of {source.name} transposed, as PEFT saved "
                "them before 0.19.1. Merge it with the release of PEFT that trained it, and give the result as "
                "model.source."
            )

    def _misfit_advice(self) -> str:
        """Returns what to do about an adapter that does not fit, given the base model that its config names."""
        trained_on = self._adapter.config.get("base_model_name_or_path", str, "")
        if not trained_on:
            return "Give the model that it was trained on as model.source."
        if self._base_name in (trained_on, str(Path(trained_on).resolve())):
            return (
                "It names this model as its base, so the base has changed since, or was loaded with other modules for "
                f"training. Load the base as it was then. {MERGE_WITH_PEFT}"
            )
        return f"It was trained on {trained_on}. If that is another model, give it as model.source."

    def _unmergeable_error(self, names: list[str]) -> Refused:
        """Returns the error for an adapter that changes these tensors, which only PEFT can merge."""
        cause = f"The adapter {self._adapter.folder.name} changes {join_first(names)}, which cannot be merged"
        return Refused(f"{cause}. {MERGE_WITH_PEFT}")


def _canonical_tower_name(name: str) -> str:
    """Returns a vision tower's name without the levels that some releases of transformers add, and others drop."""
    return name.removeprefix("model.").replace(".vision_model.", ".")
