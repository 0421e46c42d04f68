"""Finds transformers' own class for an architecture. It imports neither transformers nor torch, since planning asks."""

import ast
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from pipeline.models.families import FAMILIES

_AUTO_MODULE = "transformers/models/auto/modeling_auto.py"
# That module's tables of the classes that generate text, as pairs of a model_type and a class's name.
_TABLES = (
    "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
    "MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES",
)
# A layer of these passes only its hidden states to the next, as in our families. In others, layers may share keys and
# values or have embeddings of their own, so they cannot be loaded one at a time.
_INDEPENDENT_LAYERS = (
    "DeepseekV3ForCausalLM",
    "Glm4MoeForCausalLM",
    "Llama4ForConditionalGeneration",
    "MiniMaxM2ForCausalLM",
    "Ministral3ForCausalLM",
    "Mistral3ForConditionalGeneration",
    "NemotronHForCausalLM",
    "Qwen3NextForCausalLM",
    "Qwen3VLForConditionalGeneration",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForConditionalGeneration",
)


def find_model_class(architecture: str) -> str | None:
    """Returns the name of the installed transformers' class that generates text for an architecture, or else None.

    `architecture` is a name from `architectures` in config.json, or the `model_type` of a config that has none.
    """
    pairs = _model_classes()
    for _, name in pairs:
        if _normalize(name) == _normalize(architecture):
            return name
    return next((name for model_type, name in pairs if model_type == architecture), None)


def loads_by_layer(model_class: str) -> bool:
    """Returns whether the class is known to compute the same when its layers are loaded one at a time."""
    return model_class in _INDEPENDENT_LAYERS or any(model_class in each.ARCHITECTURES for each in FAMILIES.values())


def _normalize(class_name: str) -> str:
    """Returns a name without its case and underscores, since transformers spells some otherwise: MPT as Mpt."""
    return class_name.replace("_", "").lower()


@cache
def _model_classes() -> list[tuple[str, str]]:
    """Returns each (model_type, class name) of `_TABLES`, in their order, read from transformers' source."""
    source = Path(str(distribution("transformers").locate_file(_AUTO_MODULE))).read_bytes()
    assignments = [node for node in ast.parse(source).body if isinstance(node, ast.Assign)]
    tables = {ast.unparse(assignment.targets[0]): assignment.value for assignment in assignments}

    pairs = []
    for table in filter(None, map(tables.get, _TABLES)):
        for node in ast.walk(table):
            match node:
                case ast.Tuple([ast.Constant(str(model_type)), ast.Constant(str(name))]):
                    pairs.append((model_type, name))
    return pairs
