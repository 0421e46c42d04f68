"""Models that were published already quantized, and TensorRT-LLM's name for each scheme."""

from typing import Any

from pipeline.models.fields import Fields
from pipeline.models.folder import Folder

MODELOPT_CONFIG = "hf_quant_config.json"


def published_scheme(folder: Folder) -> str | None:
    """None for float weights. A scheme that TensorRT-LLM has no name for keeps its own, in lower case."""
    if MODELOPT_CONFIG in folder.files:
        whole = Fields(folder.json(MODELOPT_CONFIG), f"{MODELOPT_CONFIG} of {folder.name}")
        algo: str | None = Fields(whole.get("quantization", dict[str, Any]), whole.where).get("quant_algo", str, None)
        return "FP8_BLOCK_SCALES" if algo == "fp8_pb_wo" else algo
    where = f"config.json of {folder.name}"
    if not (raw := Fields(folder.json("config.json"), where).get("quantization_config", dict[str, Any], None)):
        return None
    config = Fields(raw, f"quantization_config in {where}")
    method = str(config.get("quant_method", str, "unnamed")).lower()
    if method == "fp8" and raw.get("weight_block_size") == [128, 128]:
        return "FP8_BLOCK_SCALES"
    if method == "compressed-tensors":
        group = config.get("config_groups", dict[str, dict[str, Any]], {}).get("group_0", {})
        weights, inputs = (
            Fields(group, config.where).get(name, dict[str, Any], {}) for name in ("weights", "input_activations")
        )
        described = (weights.get("type"), weights.get("num_bits"), weights.get("strategy"), inputs.get("strategy"))
        if described == ("float", 8, "channel", "token"):
            return "FP8_PER_CHANNEL_PER_TOKEN"
    return method
