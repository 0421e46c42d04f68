"""Reads the fields of config.json that vLLM's rules need, and that a `ModelSpec` does not hold."""

from typing import Any, NamedTuple

from pipeline.config import Config
from pipeline.models.fields import Fields
from pipeline.models.hub import open_folder
from pipeline.models.opening import open_base_folder
from pipeline.models.packed.config import DeclaredQuantization, declared_quantization
from pipeline.store.files import absolute


class PublishedConfig(NamedTuple):
    """What a model's config says of its language model."""

    text: dict[str, Any]  # `text_config`, or the whole config of a model that has only text
    scheme: DeclaredQuantization | None

    def size(self, name: str) -> int:
        """Returns a field's value, or 0 unless that is one integer."""
        value = self.text.get(name)
        return value if type(value) is int else 0

    @property
    def longrope_switch(self) -> int:
        """Returns the length beyond which LongRoPE takes its long factors, or 0 if the model has none."""
        rope = self.text.get("rope_scaling") or self.text.get("rope_parameters")
        if not (isinstance(rope, dict) and "long_factor" in rope):
            return 0
        name = "original_max_position_embeddings"
        return self.size(name) or PublishedConfig(rope, None).size(name)


def published_config(config: Config) -> PublishedConfig:
    """Returns the model's config, which is read once for a command. A folder that we built has no `scheme` here."""
    settings = config.settings.model
    if config.settings.engine:
        return PublishedConfig(_text_config(open_folder(config.settings.engine).json("config.json")), None)

    def read() -> PublishedConfig:
        name = str(settings.source)
        folder = None
        raw = dict(settings.shape or {})  # a preset's files may be out of reach, and its shape says the same
        if not raw or absolute(name).is_dir():
            folder = open_base_folder(settings)
            raw = folder.json("config.json")
        scheme = declared_quantization(Fields(raw, f"config.json of {name}"), folder)
        return PublishedConfig(_text_config(raw), scheme)

    return config.cached(("vllm config", settings.source, settings.revision, str(settings.shape)), read)


def _text_config(raw: dict[str, Any]) -> dict[str, Any]:
    text = raw.get("text_config")
    return text if isinstance(text, dict) else raw
