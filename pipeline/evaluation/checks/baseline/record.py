"""An earlier run to compare with, and whether the two measure the same things."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import asdict

from pipeline.config.compose import Config
from pipeline.errors import Problems, Refused
from pipeline.evaluation.metrics import ENGINE_SIZE, TASK
from pipeline.models.resolve import Model
from pipeline.models.tokenizer import CONFIG
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Frozen
from pipeline.spec.evaluation import Baseline, CheckName, Conditions, Evaluation
from pipeline.spec.record import RECORD_VERSION
from pipeline.spec.work import Generation, Prompt
from pipeline.store.digests import digest_of
from pipeline.store.files import absolute
from pipeline.system.host import host_cores, processor
from pipeline.text import nearest

_TURN_OFF: dict[CheckName, str] = {
    "parity": "evaluate.parity=false",
    "perplexity": "evaluate.text=null",
    "tasks": "evaluate.tasks=[]",
    "speed": "evaluate.speed=false",
}


# Only the fields that a comparison needs, so that a baseline outlives changes to the others.
class _Result(Frozen, frozen=True):
    format_version: int
    status: str
    metrics: dict[str, float | None]


class _Evaluation(Frozen, frozen=True):
    conditions: dict[str, dict[str, str]]


class _Plan(Frozen, frozen=True):
    evaluation: _Evaluation


def conditions(
    evaluation: Evaluation, model: Model, engine: EngineSpec, prompts: Sequence[Prompt], generation: Generation
) -> Conditions:
    """A name that is not a setting's holds a digest."""
    found: Conditions = {}
    if parity := evaluation.parity:
        found["parity"] = {
            "architecture": digest_of(model.spec),
            "prompts": _digest(prompts[: parity.max_prompts]),
            "evaluate.max_tokens": str(parity.max_tokens),
        } | _settings("generation", asdict(generation))
    if text := evaluation.perplexity:
        vocabulary = {name: data for name, data in model.tokenizer_files.items() if name != CONFIG}
        windows = _settings("evaluate", {"window": text.window, "stride": text.stride})
        found["perplexity"] = {"text": text.digest, "tokenizer": digest_of(vocabulary)} | windows
    if tasks := evaluation.tasks:
        asked = {"task_limit": tasks.limit, "num_fewshot": tasks.num_fewshot, "window": tasks.window}
        found["tasks"] = {"tasks": tasks.digest} | _settings("evaluate", asked)
    if evaluation.speed:
        load = {"prompts": _digest(prompts)} | _settings("generation", asdict(generation))
        if scenario := evaluation.scenario:
            load = _settings("evaluate", asdict(scenario)) | {"generation.num_beams": str(generation.num_beams)}
        device = str(engine.target) if engine.target else f"{host_cores()} cores of {processor()}"
        found["speed"] = {"hardware.name": device} | load
    return found


def _settings(section: str, values: Mapping[str, object]) -> dict[str, str]:
    return {f"{section}.{name}": msgspec.json.encode(value).decode() for name, value in values.items()}


def _digest(prompts: Sequence[Prompt]) -> str:
    return digest_of([prompt.token_ids for prompt in prompts])


def plan_baseline(config: Config, evaluation: Evaluation, notes: list[str]) -> Baseline | None:
    settings = config.settings.evaluate
    if not settings.baseline:
        return None
    cited, folder = config.cite("evaluate.baseline"), _find(settings.baseline, config.settings.output_dir)
    metrics, theirs = _read(folder, cited)
    ours, problems = evaluation.conditions, Problems()
    for check, turn_off in _TURN_OFF.items():
        if check in ours and check in theirs:
            if differences := _differences(ours[check], theirs[check]):
                problems.add(f"{cited} cannot be compared on {check}: {differences}. Match it, or try {turn_off}.")
        elif check in theirs and check in evaluation.skipped:
            problems.add(f"{cited} has {check}, which cannot be checked here. {evaluation.skipped[check]}")
        elif check in ours or check in theirs:
            notes.append(f"Only {'this run' if check in ours else 'the baseline'} has {check}, so it is not compared.")
    if not ours.keys() & theirs.keys():
        made = " and ".join(theirs)
        problems.add(f"{cited} measured {made}, and this run does not. Give it the baseline's evaluate settings.")
    for name in settings.tolerances or ():
        if name not in metrics:
            guess = f" Did you mean {match}?" if (match := nearest(name, metrics)) else ""
            problems.add(f"evaluate.tolerances names {name}, which the baseline did not measure.{guess}")
        elif (check := _check_behind(name)) not in ours:
            problems.add(f"evaluate.tolerances names {name}, and this run does not measure {check}. Drop it.")
    problems.check()
    tolerance = None if settings.tolerance == "auto" else settings.tolerance
    return Baseline(str(folder), metrics, tolerance, settings.tolerances or {})


def _check_behind(metric: str) -> CheckName:
    if metric.startswith(TASK):
        return "tasks"
    if metric.endswith(("perplexity", "bits_per_byte")):
        return "perplexity"
    return "parity" if metric.endswith(("agreement", "kl", "logit_error")) else "speed"


def _find(name: str, output_dir: str) -> Path:
    """A run's folder, its result.json, or its name under the output folder."""
    places = (absolute(name), absolute(output_dir) / name, absolute(output_dir) / "runs" / name)
    path = next(filter(Path.exists, places), places[0]).resolve()
    return path.parent if path.name == "result.json" else path


def _read(folder: Path, cited: str) -> tuple[dict[str, float], dict[str, dict[str, str]]]:
    try:
        result = msgspec.json.decode((folder / "result.json").read_bytes(), type=_Result)
        if result.format_version > RECORD_VERSION:
            raise Refused(f"{cited} was written by a later release, in format {result.format_version}. Upgrade.")
        if result.status not in ("ok", "below_threshold") or result.metrics.keys() <= {ENGINE_SIZE}:
            raise Refused(f"{cited} was not evaluated (its status is {result.status}). Give a run that was.")
        plan = msgspec.json.decode((folder / "plan.json").read_bytes(), type=_Plan)
    except OSError as error:
        raise Refused(
            f"{cited} is not a run: {error.filename} cannot be read ({error.strerror}). "
            "Give a run's folder, or a copy of its result.json and plan.json."
        ) from None
    except msgspec.DecodeError as error:
        raise Refused(f"{cited} has a damaged record: {error}. Give another run.") from None
    metrics = {name: value for name, value in result.metrics.items() if value is not None}
    if broken := sorted(result.metrics.keys() - metrics.keys()):
        raise Refused(f"{cited} has no finite {broken[0]} to compare with. Give the run of a working engine.")
    return metrics, plan.evaluation.conditions


def _differences(ours: dict[str, str], theirs: dict[str, str]) -> str:
    if ours.keys() != theirs.keys():
        return "one is timed on a scenario and the other on its own prompts"
    return "; ".join(
        f"{name} is {value} here and {theirs[name]} there" if "." in name else f"the two differ in their {name}"
        for name, value in ours.items()
        if value != theirs[name]
    )
