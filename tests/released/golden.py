"""What make_golden.py and the tests share. It uses only the public interface, so it runs under any release."""

import inspect
import json
import pkgutil
import re
import tarfile
from pathlib import Path

import requests

import pipeline

RELEASES = ("a57f64b", "3ceb6e6")  # oldest first
MADE_IN = Path("/tmp/pipeline-golden")  # the prefix of every path in the records
ARCHIVE = "artifacts.tar.xz"
SAMPLED = "sampled.tar.xz"  # from make_sampled.py
RECORDS = (".json", ".yaml")

# The first releases' interface.json also lists these, which the user docs never showed and which may change.
UNDOCUMENTED_NAMES = {
    "pipeline.api": ("plan", "run", "load", "Engine", "Plan", "Run"),  # the docs have the first three in `pipeline`
    "pipeline.api.replay": ("Replay",),
    "pipeline.api.sweeps": ("Sweep", "SweepObserver"),
    "pipeline.api.sweep_plan": ("SweepPlan",),
}
UNDOCUMENTED_KEYWORDS = ("command", "multirun", "fail_fast")


def read(path):
    return json.loads(Path(path).read_text())


def rows(run, name="generations.jsonl"):
    return [json.loads(line) for line in Path(run, name).read_bytes().splitlines()]


def only(folder):
    (path,) = Path(folder).iterdir()
    return path


def pinned(release, name):
    return read(Path(__file__).parent / release / name)


def unpack(folder, release=RELEASES[0], name=ARCHIVE):
    """No digest covers a path, so moving the artifacts leaves every key and manifest valid."""
    with tarfile.open(Path(__file__).parent / release / name) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    for path in folder.rglob("*"):
        if path.suffix in RECORDS and bytes(MADE_IN) in (content := path.read_bytes()):
            path.write_bytes(content.replace(bytes(MADE_IN), bytes(folder)))
    return folder


def fields(value, prefix=""):
    """Every path in a JSON value, with the kind of value there. A null says nothing of the kind."""
    found = {prefix} - {""}
    if isinstance(value, dict):
        return found.union(*(fields(each, f"{prefix}.{name}".lstrip(".")) for name, each in value.items()))
    if isinstance(value, list):
        return found.union(*(fields(each, f"{prefix}[]") for each in value))
    kind = {str: "text", bool: "boolean", int: "number", float: "number"}.get(type(value))
    return {f"{prefix}: {kind}", prefix} if kind else found


def parameters(function):
    return [
        {"name": each.name, "kind": each.kind.name}
        | ({} if each.default is each.empty else {"default": repr(each.default)})
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]


def named(name):
    return pkgutil.resolve_name(name)


def documented_names(names):
    """Returns the names of an interface.json that the user docs show, each with its documented parameters."""
    documented = {}
    for name, recorded in names.items():
        module, _, attribute = name.partition(":")
        if attribute.partition(".")[0] not in UNDOCUMENTED_NAMES.get(module, ()):
            documented[name] = recorded and [each for each in recorded if each["name"] not in UNDOCUMENTED_KEYWORDS]
    return documented


def answer_fields(root, route, body):
    method, path = route.split()
    answer = requests.request(method, root + path, json=body, timeout=120)
    assert answer.status_code == 200, f"{route}: {answer.text}"
    if path == "/metrics":
        return set(re.findall(r"^# TYPE (pipeline_\w+(?<!_created) \w+)$", answer.text, re.M))
    return fields(answer.json()) if answer.content else set()


def results(folder):
    """One of each thing that the Python interface returns, under the name that the docs give it."""
    sweeps, replays = named("pipeline.api.sweeps"), named("pipeline.api.replay")
    asked = [f"recipe={folder}/usual.yaml", "evaluate.parity=false"]
    found = {"plan": pipeline.plan(asked), "run": pipeline.run(asked)}
    try:
        pipeline.plan([*asked, "parallel.tp=99"])
    except pipeline.Refused as refusal:
        found["refusal"] = refusal
    with pipeline.load(asked) as engine:
        (found["row"],) = engine.generate(["Hello"], max_new_tokens=2)
        (found["scored"],) = engine.score("Hello, world", logits=True)
    return found | {
        "engine": engine,
        "replayed": replays.replay(found["run"].path),
        "planned": named("pipeline.api.sweep_plan:plan_sweep")([*asked, "dtype=float32,int8"]),
        "done": sweeps.resume_sweep(only(folder / "sweep/sweeps")),
        "report": sweeps.report([only(folder / "sweep/sweeps")]),
    }


def kind_of(expression, found):
    """What a caller can do with the value, whichever class it has."""
    value = eval(expression, dict(found))
    kinds = {"boolean": bool, "number": int | float, "text": str, "path": Path, "mapping": dict, "list": list | tuple}
    return next((name for name, kind in kinds.items() if isinstance(value, kind)), "object")
