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

_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\."
    r"(?P<role>lora_[AB]\.weight|lora_B\.bias|(?:base_layer\.)?\w+)"
)
_MERGEABLE = re.compile(
    r"lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector|trainable_tokens_delta"
    r"|(base_layer\.)?(weight|bias)"
)
_FOR_TRAINING = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
# These rewrite the base model's weights as well, so the adapter alone is not the whole change.
_REWRITING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
# The parameters of transformers' stacked experts, in the order in which PEFT wraps them.
_EXPERT_PARAMETERS = ("gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias")
_MERGE_WITH_PEFT = "Merge it with PEFT's merge_and_unload, and give the result as model.source."


@dataclass(frozen=True)
class Adapter:
    folder: Folder
    identity: str
    config: Fields
    modules: dict[str, LoraModule]  # by the name that transformers gave the module during training

    def vocab_size(self, model: ModelSpec) -> int:
        """Returns the size of the adapted vocabulary. An adapter that added tokens saves the longer embedding whole."""
        for naming in FAMILIES[model.family].naming(model).alternatives():
            embedding = self.modules.get(tensor_sources(model, naming)[EMBEDDING].name.removesuffix(".weight"))
            if embedding and (saved := embedding.saved("weight")):
                return saved.shape[0]
        return model.vocab_size


def open_adapter(folder: Folder) -> Adapter:
    file = next((f for f in ("adapter_model.safetensors", "adapter_model.bin") if f in folder.files), None)
    if file is None or ADAPTER_CONFIG not in folder.files:
        raise Refused(
            f"{folder.name} lacks {ADAPTER_CONFIG} or adapter_model.safetensors. "
            "Give model.adapter a folder saved by PEFT."
        )
    config = Fields(folder.json(ADAPTER_CONFIG), str(folder.path / ADAPTER_CONFIG))
    config.require(peft_type="LORA", layer_replication=None, alora_invocation_tokens=None, use_qalora=False)
    config.require(arrow_config=None, kasa_config=None)  # one routes by the input, and one truncates the base
    if str(config.get("init_lora_weights", Any, "")).startswith(_REWRITING_INITS):
        raise config.unsupported("init_lora_weights", "an adapter converted to plain LoRA when it was saved")

    by_module: dict[str, dict[str, StoredTensor]] = {}
    for name, tensor in strip_wrappers(read_tensors(folder, [file]), folder.name).items():
        if _FOR_TRAINING.search(name):
            continue
        plain = re.sub(r"\.(modules_to_save|token_adapter)\.", ".", name).replace(".original_module.", ".base_layer.")
        if not (match := _TENSOR.fullmatch(plain)) or "lora_" in match["module"]:
            raise Refused(f"The adapter {folder.name} holds {name}, which cannot be merged. {_MERGE_WITH_PEFT}")
        by_module.setdefault(match["module"], {})[match["role"]] = tensor
    modules = [_module(name, tensors, config) for name, tensors in by_module.items()]
    return Adapter(folder, identity(folder, [ADAPTER_CONFIG, file]), config, {each.name: each for each in modules})


def _module(name: str, tensors: dict[str, StoredTensor], config: Fields) -> LoraModule:
    """Works out which parameter the tensors adapt, where target_parameters chose it.

    PEFT saves no parameter's name. It wraps the module once for each, so each earlier one is a `.base_layer` deeper.
    """
    owner = name.replace(".base_layer", "")
    targets = tuple(f".{target}" for target in config.get("target_parameters", list[str], []))
    parameters = _EXPERT_PARAMETERS if owner.endswith(".experts") else ("weight",)
    outermost_first = [f"{owner}.{each}" for each in reversed(parameters) if f".{owner}.{each}".endswith(targets)]
    depth = name.count(".base_layer")
    if "lora_A.weight" not in tensors or depth >= len(outermost_first):
        return LoraModule(name, tensors, config)
    parameter = outermost_first[depth]
    return LoraModule(parameter.removesuffix(".weight"), tensors, config, parameter)


class _Target(NamedTuple):
    module: LoraModule
    source: TensorSource  # where the part was in the model that was trained

    @property
    def experts(self) -> int:
        return 1 if self.source.expert is None else self.source.shape[0]


class FittedAdapter:
    """An adapter matched to a model's parts. Refuses, from the headers alone, one that does not fit.

    transformers renames and stacks tensors as it loads them, so the adapter's names need not be those in the base's
    files. Each is looked up under every naming that the family has.
    """

    def __init__(self, adapter: Adapter, model: ModelSpec, base: str) -> None:
        self._adapter, self._base = adapter, base
        self._targets: dict[Part, _Target] = {}
        naming = FAMILIES[model.family].naming(model)
        for alternative in naming.alternatives():
            for part, source in tensor_sources(model, alternative).items():
                if module := adapter.modules.get(source.name.removesuffix(f".{part.kind}")):
                    self._targets.setdefault(part, _Target(module, source))
        # Those outside the decoder, such as a vision tower's.
        self._unread = {
            _tower_name(name): module
            for name, module in adapter.modules.items()
            if naming.buffers.fullmatch(f"{name}.weight")
        }
        self._check()
        if model.tied_head:
            self._share_trained_rows(tensor_sources(model, naming)[HEAD])

    def saved(self, part: Part, *, shared_only: bool = False) -> StoredTensor | None:
        """Returns the adapter's own copy of the tensor that holds the part."""
        target = self._targets.get(part)
        return target.module.saved(part.kind, shared_only=shared_only) if target else None

    def changes(self, part: Part) -> bool:
        return part in self._targets

    def merge(self, part: Part, array: Array) -> Array:
        """Returns the part with the adapter's change."""
        if not (target := self._targets.get(part)):
            return array
        module, source = target
        if part.kind == "bias":
            return module.merged_bias(array, source.rows)
        return module.merged_weight(
            array, source.rows, transposed=source.transposed, expert=source.expert or 0, experts=target.experts
        )

    def check_unread(self, tensors: dict[str, StoredTensor]) -> None:
        """Refuses unless `merge_unread` can apply all that the adapter has for these tensors outside the decoder."""
        shapes = {_tower_name(name): tensor.shape for name, tensor in tensors.items()}
        misfits = []
        for name, module in self._unread.items():
            kinds = [role.removeprefix("base_layer.") for role in module.tensors if not role.startswith("lora_")]
            has_copied_tensors = all(f"{name}.{kind}" in shapes for kind in kinds)
            if not (has_copied_tensors and module.fits(shapes.get(f"{name}.weight", ()))):
                misfits.append(module.name)
        if misfits:
            raise self._unmergeable(misfits)

    def merge_unread(self, name: str, tensor: StoredTensor) -> Array:
        """Returns a tensor from outside the decoder, with the adapter's change."""
        owner, _, kind = _tower_name(name).rpartition(".")
        if not (module := self._unread.get(owner)):
            return tensor.read()
        array = (module.saved(kind) or tensor).read()
        if kind == "weight":
            return module.merged_weight(array, slice(None))
        return module.merged_bias(array, slice(None)) if kind == "bias" else array

    def _share_trained_rows(self, head_source: TensorSource) -> None:
        """PEFT gives a tied head the embedding's trained rows, and saves them once."""
        embedding = self._targets.get(EMBEDDING)
        if not embedding or TRAINED_ROWS not in embedding.module.tensors:
            return
        bare = LoraModule(head_source.name.removesuffix(".weight"), {}, self._adapter.config)
        head = self._targets[HEAD].module if HEAD in self._targets else bare
        tensors = {TRAINED_ROWS: embedding.module.tensors[TRAINED_ROWS]} | head.tensors
        self._targets[HEAD] = _Target(replace(head, tensors=tensors, tied_to=embedding.module.name), head_source)

    def _check(self) -> None:
        targets = {(target.module.name, part.kind): target for part, target in self._targets.items()}
        misfits = []
        for name, module in self._adapter.modules.items():
            if _tower_name(name) in self._unread:
                continue
            if unknown := [f"{name}.{role}" for role in module.tensors if not _MERGEABLE.fullmatch(role)]:
                raise self._unmergeable(unknown)
            if name.endswith("_proj_bias"):
                raise self._unmergeable([name])
            if LORA_BIAS in module.tensors and (name, "weight") in targets and (name, "bias") not in targets:
                raise module.config.unsupported("lora_bias", f"a bias only on layers that have one, unlike {name}")
            kinds = {"bias" if role.endswith("bias") else "weight" for role in module.tensors}
            if not all((name, kind) in targets and self._fits(targets[name, kind], kind) for kind in kinds):
                misfits.append(name)
        if misfits:
            cause = f"The adapter {self._adapter.folder.name} does not fit this model at {join_first(misfits)}"
            raise Refused(f"{cause}. {self._advice()}")

    def _fits(self, target: _Target, kind: str) -> bool:
        module, source = target
        if (saved := module.saved(kind)) and saved.shape != source.shape:
            return False
        if kind == "bias":
            return True
        shape = source.shape[-2:][::-1] if source.transposed else source.shape[-2:]
        fits = module.fits(shape, transposed=source.transposed, experts=target.experts)
        if target.experts > 1 and module.fits(shape[::-1], experts=target.experts):
            self._check_orientation(source, is_square=fits)
        return fits

    def _check_orientation(self, source: TensorSource, *, is_square: bool) -> None:
        """Some releases of PEFT took a stack's inputs for its outputs. Later ones cannot load what those saved."""
        version = self._adapter.config.get("peft_version", str, "")
        was_swapped = version == "0.19.0" or (version in ("0.18.0", "0.18.1") and not source.transposed)
        if was_swapped or not is_square:
            raise Refused(
                f"The adapter {self._adapter.folder.name} has the factors of {source.name} transposed, as PEFT saved "
                "them before 0.19.1. Merge it with the release of PEFT that trained it, and give the result as "
                "model.source."
            )

    def _advice(self) -> str:
        named = self._adapter.config.get("base_model_name_or_path", str, "")
        if not named:
            return "Give the model that it was trained on as model.source."
        if self._base in (named, str(Path(named).resolve())):
            return (
                "It names this model as its base, so the base has changed since, or was loaded with other modules for "
                f"training. Load the base as it was then. {_MERGE_WITH_PEFT}"
            )
        return f"It was trained on {named}. If that is another model, give it as model.source."

    def _unmergeable(self, names: list[str]) -> Refused:
        cause = f"The adapter {self._adapter.folder.name} changes {join_first(names)}, which cannot be merged"
        return Refused(f"{cause}. {_MERGE_WITH_PEFT}")


def _tower_name(name: str) -> str:
    """Returns the name without the levels that releases of transformers add to a vision tower's, or drop."""
    return name.removeprefix("model.").replace(".vision_model.", ".")
