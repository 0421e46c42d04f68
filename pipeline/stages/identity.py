"""The identity of a Plan's engine and its default decoding, as a run records them and a server states them."""

from collections.abc import Mapping
from pathlib import Path

from pipeline.backends import get_backend
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.identity import EngineIdentity
from pipeline.spec.plan import Plan
from pipeline.spec.work import Generation
from pipeline.store.cache import MANIFEST, read_manifest
from pipeline.store.digests import digest_of
from pipeline.system.host import cpu_model_name, installed_versions

# The keys of EngineIdentity.model. They are stored, and shown to the user.
WEIGHTS = "weights"
MODEL_CONFIG = "model config"
COMPUTE_DTYPE = "compute dtype"
QUANTIZATION = "quantization"
KV_CACHE = "KV cache dtype"
TOKENIZER = "tokenizer"
END_TOKENS = "end tokens"


def engine_identity(plan: Plan) -> EngineIdentity:
    """Returns the identity of an engine that has been built, and runs on this machine."""
    return engine_identity_on(plan, cpu_model_name(), installed_versions(), _gpu_build_digest(plan))


def engine_identity_on(plan: Plan, cpu: str, installed: Mapping[str, str], gpu_build: str | None) -> EngineIdentity:
    """Returns the engine's identity on a machine with this processor and these libraries.

    `installed` has the libraries' versions by name. `gpu_build` is a digest of a GPU engine's files, or None.
    """
    engine = plan.engine
    checkpoint = engine.checkpoint
    model = {
        WEIGHTS: checkpoint.weights,
        MODEL_CONFIG: digest_of(checkpoint.model),
        COMPUTE_DTYPE: checkpoint.dtype,
        QUANTIZATION: _describe_quantization(engine),
        KV_CACHE: engine.kv_cache,
        TOKENIZER: engine.tokenizer,
        END_TOKENS: ", ".join(map(str, sorted(engine.end_token_ids))),
    }
    runtime: dict[str, str | None] = {
        "device": plan.device.name if plan.device.is_gpu else cpu,
        "backend": engine.backend,
        "build options": _build_options_digest(engine),
        "parallel.tp": str(engine.parallel.tp),
        "parallel.pp": str(engine.parallel.pp),
        "GPU build": gpu_build,
    }
    if engine.parallel.ep > 1:  # stated only then, so that earlier records keep their identity
        runtime["parallel.ep"] = str(engine.parallel.ep)
    for name in _limits_that_round(engine):
        runtime[f"limits.{name}"] = str(getattr(engine.limits, name))
    for name, built_with in engine.versions.items():
        # An engine may be loaded by a later library than the one that built it.
        version = installed.get(name.replace("_", "-"), built_with)
        runtime[f"{name} version"] = version if version == built_with else f"{version} (built with {built_with})"
    for name in get_backend(engine.backend).runner.kernel_packages:
        runtime[f"{name} version"] = installed.get(name)
    key = plan.stages["build"].key
    return EngineIdentity(
        key=key,
        dtype=engine.precision,
        adapter=checkpoint.adapter,
        model=model,
        runtime=runtime,
        sampler_version=plan.sampler_version,
    )


def decoding_defaults(generation: Generation) -> dict[str, str]:
    """Returns the generation settings that decide the answer to a client that states none, as text by name.

    Those without effect, such as `top_k` in greedy decoding, are left out. `stop`, `logit_bias` and `json_schema` are
    given as digests.
    """
    numbers = ["temperature", "num_beams", "repetition_penalty", "frequency_penalty", "presence_penalty"]
    if generation.temperature:
        numbers += ["top_k", "top_p", "min_p"]
    if generation.num_beams > 1:
        numbers.append("length_penalty")
    defaults = {name: f"{getattr(generation, name):g}" for name in numbers}
    defaults["skip_special_tokens"] = str(generation.skip_special_tokens).lower()
    for name in ("stop", "logit_bias", "json_schema"):
        value = getattr(generation, name)
        if value:
            defaults[name] = f"digest {digest_of(value)}"
    return defaults


def _limits_that_round(engine: EngineSpec) -> tuple[str, ...]:
    """Returns the names of the limits that may change how the engine rounds."""
    if not engine.takes_any_limits:
        return engine.limits.__struct_fields__
    if get_backend(engine.backend).runner.is_batch_invariant:
        return ()
    return ("max_batch_size", "max_beam_width")  # they decide how many tokens a step holds


def _describe_quantization(engine: EngineSpec) -> str | None:
    """Returns the weights' format and how they were rounded, or None if we did not quantize them."""
    quantization = engine.quantization
    if not quantization:
        return None
    return f"{quantization.weights} (group_size={quantization.group_size}, method={quantization.method})"


def _build_options_digest(engine: EngineSpec) -> str:
    """Returns a digest of the cache key's inputs that have no entry of their own in the identity."""
    checkpoint = engine.checkpoint
    of_checkpoint = [checkpoint.versions, checkpoint.split_embedding, checkpoint.kv_scales]
    return digest_of([of_checkpoint, engine.options, engine.target, engine.max_scored_len, engine.generation_config])


def _gpu_build_digest(plan: Plan) -> str | None:
    """Returns a digest of a GPU engine's files, or None if the plan has no built GPU engine.

    Builders pick kernels by timing them, so one cache key has many builds.
    """
    folder = plan.stages["build"].path
    if not (plan.device.is_gpu and folder and (Path(folder) / MANIFEST).exists()):
        return None
    return digest_of(read_manifest(Path(folder)).files)
