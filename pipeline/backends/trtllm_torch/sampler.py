"""Which of TensorRT-LLM's samplers runs, and the generation settings that it would ignore.

Until 1.3.0rc25 only the C++ sampler applies a request's seed, penalties and min_p, and it cannot speculate.
"""

from collections.abc import Iterator

from packaging.version import Version

from pipeline.backends.rules import option_problem
from pipeline.backends.trtllm.options import TrtllmOptions
from pipeline.backends.trtllm.toolchain import planned_release
from pipeline.config import Config
from pipeline.errors import Problem
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.work import Generation

CPP_SAMPLER = "TRTLLMSampler"
SPECULATION = "speculative_config"
_DEFAULT_SAMPLER_SUFFICES = Version("1.3.0rc25")
_CPP_SAMPLER_REMOVED = Version("1.3.0rc26")
# Without the C++ sampler each of these must keep its default. Sampling is among them because it would have no seed.
_NEED_CPP_SAMPLER = ("temperature", "repetition_penalty", "frequency_penalty", "presence_penalty", "logit_bias")


def speculates(engine: EngineSpec) -> bool:
    """Returns whether `backend.options` turns on TensorRT-LLM's own speculative decoding."""
    return bool((TrtllmOptions.of(engine).llm or {}).get(SPECULATION))


def uses_cpp_sampler(engine: EngineSpec) -> bool:
    """Returns whether the C++ sampler runs: as `backend.options` says, or else where the release needs it."""
    options = TrtllmOptions.of(engine).llm or {}
    if "sampler_type" in options:
        return bool(options["sampler_type"] == CPP_SAMPLER)
    return planned_release(engine) < _DEFAULT_SAMPLER_SUFFICES and not speculates(engine)


def sampler_problems(generation: Generation, engine: EngineSpec) -> Iterator[Problem]:
    """Yields a problem for each setting that the engine's sampler would ignore."""
    release = planned_release(engine)
    if uses_cpp_sampler(engine) or release >= _DEFAULT_SAMPLER_SUFFICES:
        return
    option = SPECULATION if speculates(engine) else "sampler_type"
    cause = f"cannot be used: with backend.options.{option}, TensorRT-LLM {release} applies no seed, penalty or bias"
    for name in _NEED_CPP_SAMPLER:
        value = getattr(generation, name)
        default = getattr(Generation(), name)
        if (value or None) != (default or None):
            key = f"generation.{name}"
            yield Problem(cause, [{key: default}, {f"backend.options.{option}": None}], key=key, value=value)


def sampler_option_problems(config: Config, engine: EngineSpec) -> Iterator[Problem]:
    """Yields a problem for each entry of `backend.options` about sampling that `LLM` would reject."""
    speculation = (TrtllmOptions.of(engine).llm or {}).get(SPECULATION)
    if speculation and not (isinstance(speculation, dict) and "decoding_type" in speculation):
        advice = "Write it as in {decoding_type: MTP, num_nextn_predict_layers: 1}"
        yield option_problem(config, SPECULATION, ", which names no decoding_type", advice=advice)
    if not uses_cpp_sampler(engine):
        return
    if speculation:
        yield option_problem(config, "sampler_type", f"={CPP_SAMPLER}, which cannot be combined with {SPECULATION}")
    elif planned_release(engine) >= _CPP_SAMPLER_REMOVED:
        yield option_problem(config, "sampler_type", f"={CPP_SAMPLER}, which was removed in {_CPP_SAMPLER_REMOVED}")
