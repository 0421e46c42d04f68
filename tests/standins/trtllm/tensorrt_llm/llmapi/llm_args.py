"""What turns trtllm-serve's YAML into `LLM`'s arguments: llmapi/llm_args.py, 0.20 and later."""

from dataclasses import dataclass


@dataclass
class DecodingConfig:
    decoding_type: str
    max_draft_len: int | None = None
    num_nextn_predict_layers: int | None = None
    speculative_model_dir: str | None = None


def update_llm_args_with_extra_dict(llm_args, llm_args_dict):
    extra = dict(llm_args_dict)
    if "speculative_config" in extra:
        extra["speculative_config"] = DecodingConfig(**extra["speculative_config"])
    return llm_args | extra
