"""What a model's generation_config.json says about how its answers are made."""

from collections.abc import Mapping
from typing import Any

PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
SAMPLING = ("temperature", "top_k", "top_p", "min_p")
# transformers applies these too, and no setting of ours does.
UNSUPPORTED = (
    "no_repeat_ngram_size",
    "min_length",
    "min_new_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
    "sequence_bias",
)
UNSUPPORTED_SAMPLING = ("typical_p", "epsilon_cutoff", "eta_cutoff")

_WITH_OR_WITHOUT_SAMPLING = (*PENALTIES, "stop_strings", "suppress_tokens", *UNSUPPORTED)
_NEUTRAL_AT_ONE = ("repetition_penalty", "top_p", "typical_p")


def effective_fields(published: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields of generation_config.json that change an answer, without those at a neutral value.

    Sampling fields count only if the file asks for sampling. `temperature` then defaults to 1, and is left out if 0.
    """
    names = list(_WITH_OR_WITHOUT_SAMPLING)
    # Some publishers give a temperature and no `do_sample`. They mean sampling, as vLLM assumes.
    if published.get("do_sample", "temperature" in published):
        names += [*SAMPLING, *UNSUPPORTED_SAMPLING]
        if published.get("temperature") is None:
            published = {**published, "temperature": 1.0}
    return {name: published[name] for name in names if _has_effect(name, published.get(name))}


def _has_effect(name: str, value: Any) -> bool:
    """Returns whether a field changes an answer when it has this value."""
    if name in _NEUTRAL_AT_ONE:
        return value not in (None, 1)
    if name == "top_k":
        return value not in (None, 0, -1)  # -1 is vLLM's spelling of "all"
    if name == "min_length":
        return value not in (None, 0, 1)  # min_length counts the prompt, which has at least one token
    return bool(value)
