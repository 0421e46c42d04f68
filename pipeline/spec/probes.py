"""probes.json: an engine's greedy answers to built-in prompts, which `pipeline verify` asks an endpoint again."""

from pipeline.spec.base import Frozen
from pipeline.spec.identity import EngineIdentity
from pipeline.spec.record import Completion
from pipeline.spec.work import Generation

PROBES = "probes.json"
PROBES_VERSION = 1
SHORTEST_PROMPT = "A"  # fits an engine if any prompt does


class Probe(Frozen, frozen=True, omit_defaults=True):
    """One built-in prompt, with the engine's answer and log probabilities."""

    row: Completion  # has `dropped_tokens` if the prompt was cut to fit the engine, and so can be sent only as ids
    generation: Generation
    # The log probability of each token from the prompt's second to the answer's last. It is empty where the backend
    # gives none, and None stands for NaN.
    logprobs: tuple[float | None, ...] = ()
    # Where the template prints the date: how many of the prompt's tokens come before that, and how many after.
    around_date: tuple[int, int] | None = None


class Probes(Frozen, frozen=True):
    """The content of probes.json."""

    format_version: int
    engine: EngineIdentity
    probes: tuple[Probe, ...]
