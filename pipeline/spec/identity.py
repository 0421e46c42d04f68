"""What a server states about its engine, for `pipeline verify` to compare with a run's."""

from msgspec import field

from pipeline.spec.base import Frozen


class EngineIdentity(Frozen, frozen=True):
    """What identifies an engine. The key says whether two engines differ, and the other fields say how."""

    key: str | None  # None where the backend builds no engine
    dtype: str
    adapter: str | None  # a digest of the adapter's files, or its hub id and commit
    # What else decides the answers, by name: the weights, the tokenizer, how they were quantized.
    model: dict[str, str | None] = field(default_factory=dict)
    # What decides only how numbers are rounded: the device, the backend, the layout, the libraries' versions.
    runtime: dict[str, str | None] = field(default_factory=dict)
    sampler_version: int = 1  # decides only which tokens a seed gives
