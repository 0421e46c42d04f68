"""The generation settings that vLLM refuses, or would ignore or change without saying so."""

from collections.abc import Iterator

from pipeline.config.schema import Settings
from pipeline.errors import Fix, Problem
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.work import Generation

_MIN_TEMPERATURE = 0.01
_MAX_TEMPERATURE = 2
_NO_BEAMS: Fix = {"generation.num_beams": 1}


def generation_problems(generation: Generation, max_beam_width: int) -> Iterator[Problem]:
    """Yields a problem for a temperature outside vLLM's range, and for each setting that its beam search ignores."""
    key = "generation.temperature"
    temperature = generation.temperature
    if temperature > _MAX_TEMPERATURE:
        cause = f"exceeds vLLM's {_MAX_TEMPERATURE}"
        yield Problem(cause, [{key: _MAX_TEMPERATURE}], key=key, value=temperature, limit=_MAX_TEMPERATURE)
    if 0 < temperature < _MIN_TEMPERATURE:
        cause = f"is below {_MIN_TEMPERATURE}, which vLLM would use in its place"
        yield Problem(cause, [{key: 0}, {key: _MIN_TEMPERATURE}], key=key, value=temperature, limit=_MIN_TEMPERATURE)

    if generation.num_beams == 1:
        return
    cause = "cannot be combined with {}: vLLM's beam search ignores it"
    beams = ("generation.num_beams", generation.num_beams)
    if generation.stop:
        key = "generation.stop"
        yield Problem(cause, [{key: []}, _NO_BEAMS], key=key, value=generation.stop, other=beams)
    if generation.repetition_penalty != 1:
        key = "generation.repetition_penalty"
        yield Problem(cause, [{key: 1}, _NO_BEAMS], key=key, value=generation.repetition_penalty, other=beams)


def sampler_problems(generation: Generation, engine: EngineSpec) -> Iterator[Problem]:
    """Yields a problem if beams are asked of an engine that has no tokenizer."""
    if generation.num_beams > 1 and not engine.tokenizer:
        cause = "cannot be used: vLLM's beam search needs a tokenizer"
        advice = "Give one as model.tokenizer"
        yield Problem(cause, [_NO_BEAMS], advice, key="generation.num_beams", value=generation.num_beams)


def speculation_problems(settings: Settings) -> Iterator[Problem]:
    """Yields a problem for each generation setting that vLLM refuses while it speculates."""
    if settings.speculate.name == "off":
        return
    generation = settings.generation
    cause = "cannot be used while vLLM speculates"
    if generation.temperature and generation.min_p:
        key = "generation.min_p"
        yield Problem(cause, [{key: 0}, {"speculate": "off"}], key=key, value=generation.min_p)
    if generation.logit_bias:
        yield Problem(cause, [{"speculate": "off"}], "Drop it", key="generation.logit_bias", subject="logit_bias")
