"""Checks the settings for speculative decoding and prefix reuse."""

from pipeline.backends import default_backend, get_backend
from pipeline.config import Config
from pipeline.errors import Fix, Problem, Refused
from pipeline.planning.hardware import ResolvedHardware
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.hardware import Device
from pipeline.spec.plan import Findings

_TURN_OFF = {"speculate": "off"}
_DRAFT_KEYS = ("speculate.dtype", "speculate.engine", "speculate.model")
_UNUSED_KEYS = {
    "off": ("speculate.max_guesses", "speculate.exact", *_DRAFT_KEYS),
    "ngram": _DRAFT_KEYS,
    "self": ("speculate.model",),
    "draft": (),
}
# The settings that say how to build a draft, and so mean nothing if one is given.
_BUILD_KEYS = {"self": ("speculate.dtype",), "draft": ("speculate.dtype", "speculate.model")}


def check_speculation(config: Config, hardware: ResolvedHardware, findings: Findings) -> None:
    """Adds notes on the `speculate` settings that have no effect. Raises Refused if the backend cannot speculate."""
    settings = config.settings.speculate
    findings.notes += config.unused_setting_notes(f"with speculate={settings.name}", *_UNUSED_KEYS[settings.name])
    if settings.engine:
        findings.notes += config.unused_setting_notes("with speculate.engine", *_BUILD_KEYS.get(settings.name, ()))

    methods = hardware.backend.runner.speculation_methods
    if settings.name not in ("off", *methods):
        cause = f"cannot be used: backend={hardware.backend.name} has a scheduler of its own"
        other_methods = [{"speculate": method} for method in methods]
        fixes = [*other_methods, _TURN_OFF, _default_backend_fix(hardware.device)]
        raise Refused(Problem(cause, fixes, key="speculate", value=settings.name))


def check_exactness(config: Config, engine: EngineSpec, findings: Findings) -> None:
    """Adds a problem if speculation could change the engine's tokens, or only a note with `speculate.exact=false`.

    Also notes that beam search does not speculate.
    """
    settings = config.settings.speculate
    if settings.name == "off":
        return
    if config.settings.generation.num_beams > 1:
        # The check below still applies, because a server's client may ask for one beam.
        findings.notes.append("Beam search does not speculate.")
    runner = get_backend(engine.backend).runner
    if runner.is_batch_invariant:
        condition = f"with backend={engine.backend}, whose speculation is always exact"
        findings.notes += config.unused_setting_notes(condition, "speculate.exact")
        return
    if not runner.quantizes_activations(engine):
        return

    reason = f"decode and prefill kernels round differently, and {engine.precision} magnifies the difference"
    if settings.exact:
        fixes: list[Fix] = [{"speculate.exact": False}, _TURN_OFF]
        findings.add(Problem(f"would change some tokens: {reason}", fixes, key="speculate", value=settings.name))
    else:
        findings.notes.append(f"Answers may differ from those without speculation, and from run to run: {reason}.")


def plan_prefix_reuse(config: Config, hardware: ResolvedHardware, findings: Findings) -> bool:
    """Returns whether the engine reuses cached prefixes. Adds a problem if it is asked to and cannot."""
    requested = config.settings.prefix_reuse
    if hardware.backend.runner.reuses_prefixes:
        return requested is not False
    if requested is True:
        cause = f"cannot be used: backend={hardware.backend.name} does not support prefix reuse"
        fixes = [{"prefix_reuse": "auto"}, _default_backend_fix(hardware.device)]
        findings.add(config.problem("prefix_reuse", cause, *fixes))
    return False


def _default_backend_fix(device: Device) -> Fix:
    """Returns the fix that selects the default backend for the device, which runs under our scheduler."""
    return {"backend": default_backend(on_gpu=device.is_gpu, sm=device.sm).name}
