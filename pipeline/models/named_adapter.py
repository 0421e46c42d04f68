"""A LoRA adapter matched to a model's tensors by their names, for an architecture that no family describes."""

from collections import defaultdict
from collections.abc import Mapping

from pipeline.errors import Problem, Refused
from pipeline.models.adapter import MERGE_WITH_PEFT, MERGEABLE_ROLE, Adapter
from pipeline.models.lora import LoraModule
from pipeline.models.tensors import Shape, StoredTensor
from pipeline.spec.base import Array
from pipeline.text import join_first

# transformers adds, drops or swaps these levels as it loads a multimodal model, or only its text model.
_OPTIONAL_LEVELS = ("model", "language_model")


class NamedAdapter:
    """An adapter whose modules each have a weight of their name and shape. The constructor raises Refused otherwise."""

    def __init__(self, adapter: Adapter, shapes: Mapping[str, Shape]) -> None:
        adapter.config.require(fan_in_fan_out=False)  # nothing would tell a square matrix from its transpose
        stored_modules = defaultdict(set)
        for name in shapes:
            stored_module = name.rpartition(".")[0]
            stored_modules[_bare_name(stored_module)].add(stored_module)

        self._modules: dict[str, LoraModule] = {}  # by the name that the model's files give the module
        misfits = []
        for name, module in adapter.modules.items():
            matches = sorted(stored_modules[_bare_name(name)])
            if len(matches) == 1 and _fits(module, matches[0], shapes):
                self._modules[matches[0]] = module
            else:
                misfits.append(name)
        if misfits:
            cause = f"changes {join_first(misfits)}, for which the model has no separate weight of that name and shape"
            advice = f"Check that it was trained on this model. {MERGE_WITH_PEFT}"
            raise Refused(Problem(cause, advice=advice, key="model.adapter", value=adapter.folder.name))

    def merge(self, name: str, tensor: StoredTensor) -> Array:
        """Returns the model's tensor of this name, with the adapter's change."""
        module_name, _, kind = name.rpartition(".")
        module = self._modules.get(module_name)
        return module.merged_tensor(kind, tensor) if module else tensor.read()


def _bare_name(module: str) -> str:
    return ".".join(level for level in module.split(".") if level not in _OPTIONAL_LEVELS)


def _fits(module: LoraModule, stored_module: str, shapes: Mapping[str, Shape]) -> bool:
    """Returns whether each of the module's tensors can be merged into the stored module's weight or bias."""
    for role in module.tensors:
        kind = "bias" if role.endswith("bias") else "weight"
        shape = shapes.get(f"{stored_module}.{kind}")
        copy = module.saved_copy(kind)
        if shape is None or not MERGEABLE_ROLE.fullmatch(role) or (copy and copy.shape != shape):
            return False

    # Without a head in the files, the head is tied to the embedding, and would be changed with it.
    if "embed" in stored_module and not any(name.endswith("lm_head.weight") for name in shapes):
        return False
    return module.fits(shapes.get(f"{stored_module}.weight", ()))
