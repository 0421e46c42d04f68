"""A LoRA adapter as PEFT saves it, merged into each weight as that is read."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.errors import Refused
from pipeline.models.fields import Fields
from pipeline.models.folder import Folder
from pipeline.models.tensors import Shape, StoredTensor
from pipeline.models.weights import identity, read_tensors
from pipeline.models.wrappers import unwrapped
from pipeline.spec.base import Array
from pipeline.text import some

ADAPTER_CONFIG = "adapter_config.json"

_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\."
    r"(?P<role>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector|trainable_tokens_delta"
    r"|(?:base_layer\.)?(?:weight|bias))"
)
_BIAS, _ROWS = "lora_B.bias", "trainable_tokens_delta"  # from lora_bias and trainable_token_indices
_FOR_TRAINING = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
# These rewrite the base model's weights as well, so the adapter alone is not the whole change.
_REWRITING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


@dataclass(frozen=True)
class Adapter:
    folder: Folder
    identity: str
    config: Fields
    modules: dict[str, dict[str, StoredTensor]]  # by the base model's module name, then by role
    twin: str = ""  # the embedding, where the head shares its trained rows

    def saved(self, name: str, *, shared_only: bool = False) -> StoredTensor | None:
        """The adapter's own copy of a base tensor. Only a base layer's is shared with a tied module."""
        module, _, kind = name.rpartition(".")
        roles = self.modules.get(module, {})
        return (None if shared_only else roles.get(kind)) or roles.get(f"base_layer.{kind}")

    def tied(self, embedding: str, head: str) -> "Adapter":
        """PEFT gives a tied head the embedding's trained rows, and saves them once."""
        ours, theirs = embedding.removesuffix(".weight"), head.removesuffix(".weight")
        if not (rows := self.modules.get(ours, {}).get(_ROWS)):
            return self
        return replace(self, modules=self.modules | {theirs: {_ROWS: rows} | self.modules.get(theirs, {})}, twin=ours)

    def merge(self, name: str, weight: Array, transposed: bool) -> Array:
        """`weight` is in its published orientation, and so is the result."""
        module, _, kind = name.rpartition(".")
        roles, factors = self.modules.get(module, {}), self._factors(module)
        if kind == "weight" and _ROWS in roles:
            weight = weight.astype(np.float32)
            weight[self._trained_tokens(module)] = _float(roles[_ROWS])  # they are the rows, not changes to them
        if not factors or (kind == "bias" and _BIAS not in roles):
            return weight
        down, up, embedding = factors
        scale = self._scale(module, rank=down.shape[0])
        if kind == "bias":
            return weight.astype(np.float32) + _float(roles[_BIAS]) * scale
        flip = transposed or embedding
        merged = (weight.T if flip else weight).astype(np.float32)
        down_blocks, up_blocks = self._blocks(module)
        merged += _spread(_float(up), up_blocks) @ (_spread(_float(down), down_blocks) * scale)
        if magnitude := roles.get("lora_magnitude_vector"):  # DoRA
            merged *= (_float(magnitude) / np.linalg.norm(merged, axis=1))[:, None]
        return merged.T if flip else merged

    def check(self, base: dict[str, tuple[Shape, bool]]) -> None:
        """`base` gives each published tensor's shape, and whether it is transposed."""
        misfits = []
        for module, roles in self.modules.items():
            kinds = {"bias" if role.endswith("bias") else "weight" for role in roles}
            if _BIAS in roles and f"{module}.weight" in base and f"{module}.bias" not in base:
                raise self.config.unsupported("lora_bias", f"a bias only on layers that have one, unlike {module}")
            if any(f"{module}.{kind}" not in base for kind in kinds) or not self._fits(module, base):
                misfits.append(module)
        if misfits and self.config.raw.get("target_parameters"):
            raise self.config.unsupported("target_parameters", "the weights of single layers. Merge it with PEFT")
        if misfits:
            raise Refused(
                f"The adapter {self.folder.name} does not fit this model at {some(misfits)}. "
                f"It was trained on {self.config.raw.get('base_model_name_or_path')}; give that as model.source."
            )

    def _fits(self, module: str, base: dict[str, tuple[Shape, bool]]) -> bool:
        roles, factors = self.modules[module], self._factors(module)
        shape, transposed = base.get(f"{module}.weight", ((), False))
        if _ROWS in roles:
            tokens = self._trained_tokens(module)
            if roles[_ROWS].shape != (len(tokens), *shape[1:]) or not all(0 <= token < shape[0] for token in tokens):
                return False
        if not factors:
            return not any(role.startswith("lora_") for role in roles)
        (down, up, embedding), (down_blocks, up_blocks) = factors, self._blocks(module)
        rows, columns = shape[::-1] if transposed or embedding else (*shape, 0)[:2]
        rank = (*down.shape, 0)[0]
        if _BIAS in roles and roles[_BIAS].shape != (rows,):
            return False
        return (down.shape, up.shape) == ((rank, columns / down_blocks), (rows, rank / up_blocks))

    def _trained_tokens(self, module: str) -> list[int]:
        stated = self.config.get("trainable_token_indices", list[int] | dict[str, list[int]])
        if isinstance(stated, list):
            return stated
        return next((ids for held in (module, self.twin) for name, ids in stated.items() if held.endswith(name)), [])

    def _blocks(self, module: str) -> tuple[int, int]:
        """In BD-LoRA one factor is block-diagonal, and only its blocks are saved."""
        stated = Fields(self.config.get("use_bdlora", dict[str, Any], {}), self.config.where)
        down, up = (
            stated.size("nblocks") if any(part in module for part in stated.get(name, list[str], [])) else 1
            for name in ("target_modules_bd_a", "target_modules_bd_b")
        )
        return down, up

    def _factors(self, module: str) -> tuple[StoredTensor, StoredTensor, bool] | None:
        match self.modules.get(module):
            case {"lora_A.weight": down, "lora_B.weight": up}:
                return down, up, False
            case {"lora_embedding_A": down, "lora_embedding_B": up}:
                return down, up, True
        return None

    def _scale(self, module: str, rank: int) -> float:
        patterns = self.config.get("alpha_pattern", dict[str, float], {})
        matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha: float = next(matching, self.config.get("lora_alpha", float, 8.0))
        return alpha / (math.sqrt(rank) if self.config.flag("use_rslora", False) else rank)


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

    modules: dict[str, dict[str, StoredTensor]] = {}
    for name, tensor in unwrapped(read_tensors(folder, [file]), folder.name).items():
        if _FOR_TRAINING.search(name):
            continue
        plain = re.sub(r"\.(modules_to_save|token_adapter)\.", ".", name).replace(".original_module.", ".base_layer.")
        if not (match := _TENSOR.fullmatch(plain)) or "lora_" in match["module"]:
            raise Refused(f"The adapter {folder.name} holds {name}, which cannot be merged. Merge it with PEFT.")
        modules.setdefault(match["module"], {})[match["role"]] = tensor
    return Adapter(folder, identity(folder, [ADAPTER_CONFIG, file]), config, modules)


def _spread(stacked: Array, blocks: int) -> Array:
    """The block-diagonal matrix, from its blocks one above the other."""
    parts = stacked.reshape(blocks, -1, stacked.shape[1])
    whole: Array = np.einsum("ab,aij->aibj", np.eye(blocks, dtype=np.float32), parts)
    return whole.reshape(len(stacked), -1)


def _float(tensor: StoredTensor) -> Array:
    return tensor.read().astype(np.float32)
