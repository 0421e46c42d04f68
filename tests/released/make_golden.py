"""Records what a release writes and accepts: `python -m tests.released.make_golden REVISION`.

The revision's own code does the work, and the result goes to tests/released/REVISION/. That folder stands for what
users already have, so when a test of it fails, mend the code and leave the folder alone. This script follows the
internals of the newest release, so an older folder cannot be made again.
"""

import io
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import time
from importlib.metadata import version
from pathlib import Path

import pipeline
from tests.released.golden import (
    ARCHIVE,
    MADE_IN,
    answer_fields,
    fields,
    kind_of,
    named,
    only,
    parameters,
    read,
    results,
    rows,
)

HERE = Path(__file__).parent
USUAL = f"recipe={MADE_IN}/usual.yaml"
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
}
ROPES = {
    "linear": {"factor": 2.0},
    "dynamic": {"factor": 2.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 32},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32},
}
BACKENDS = {
    "onnxruntime": ["backend=onnxruntime", "hardware=cpu"],
    "rtx": ["backend=tensorrt", "backend.library=rtx", "hardware=l4"],
    "tensorrt": ["backend=tensorrt", "backend.library=tensorrt", "hardware=l4"],
    "trtllm": ["backend=trtllm", "hardware=l4"],
    "trtllm_torch": ["backend=trtllm_torch", "hardware=l4"],
}
BODIES = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 2, "logprobs": 0, "return_token_ids": True},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 16},
    "/tokenize": {"prompt": "Hello"},
    "/detokenize": {"tokens": [40, 41]},
}
NAMES = {
    "pipeline": "plan run load Refused Failed",
    "pipeline.api": "Observer Engine.generate Engine.score",
    "pipeline.api.replay": "replay resume",
    "pipeline.api.sweeps": "sweep resume_sweep report",
    "pipeline.api.sweep_plan": "plan_sweep",
}
ATTRIBUTES = {
    "plan": "world_size engine.limits.max_seq_len stages['build'].action ranks[0].memory.total settings['parallel.tp']",
    "run": "status metrics path plan.world_size generations[0].text stages['build'].path stages['build'].status",
    "run.result": "status run_dir command started model stages metrics checks skipped_checks notes versions hardware",
    "refusal": "problems problems[0]",
    "engine": "world_size plan.world_size",
    "row": "index prompt prompt_token_ids token_ids text finish_reason dropped_tokens",
    "scored": "logprobs logprobs[0] greedy logits.shape",
    "replayed": "original run.status same_tokens differences",
    "planned": "points points[0].number points[0].values points[0].overrides points[0].plan.world_size",
    "done": "status path best.swept rows rows[0].metrics rows[0].status rows[0].path",
    "report": "path best.swept rows rows[0].metrics",
}


def main(revision):
    MADE_IN.mkdir()
    try:
        source = MADE_IN / "source"
        packed = subprocess.run(["git", "archive", revision], cwd=HERE.parents[1], stdout=subprocess.PIPE, check=True)
        source.mkdir()
        subprocess.run(["tar", "-x"], cwd=source, input=packed.stdout, check=True)
        shutil.copytree(HERE, source / "tests/released", dirs_exist_ok=True)
        (MADE_IN / "scratch").mkdir()
        env = os.environ | {
            "PYTHONPATH": str(source),
            "ORT_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_CACHE": f"{MADE_IN}/scratch/hub",
            "XDG_CACHE_HOME": f"{MADE_IN}/scratch/user-cache",
        }
        code = f"from tests.released.make_golden import record; record({str(HERE.absolute() / revision)!r})"
        subprocess.run([sys.executable, "-P", "-c", code], cwd=MADE_IN / "scratch", env=env, check=True)
    finally:
        shutil.rmtree(MADE_IN)


def record(destination):
    """In a process whose `pipeline` and `tests` are the revision's."""
    assert Path(pipeline.__file__).is_relative_to(MADE_IN)
    make_models()
    make_artifacts()
    make_drafted_deployment()
    packed = pack()  # now, since looking at the interface adds to the cache
    recorded = {"keys.json": keys(), "interface.json": interface()}
    Path(destination).mkdir(exist_ok=True)
    Path(destination, ARCHIVE).write_bytes(packed)
    for name, value in recorded.items():
        Path(destination, name).write_bytes(neutral(name, json.dumps(value, indent=1).encode() + b"\n"))


def call(*words, code=0):
    from tests.conftest import command

    return command(*words, code=code).out


def make_models():
    from tests import tiny

    model = tiny.native(MADE_IN / "model", "llama", **SHAPE).path
    tiny.save_tokenizer(model, chat_template=tiny.TEMPLATE)
    for name, make in tiny.FAMILIES.items():
        make(MADE_IN / "shapes" / name)
    for name, scaling in ROPES.items():
        config = shutil.copytree(model, MADE_IN / "shapes" / f"rope_{name}") / "config.json"
        tiny.edit_json(config, rope_parameters={"rope_type": name, "rope_theta": 1e4} | scaling)
    for pattern in ("*.safetensors", "pytorch_model*"):
        for weights in MADE_IN.glob(f"shapes/*/{pattern}"):
            weights.unlink()
    (MADE_IN / "prompts.json").write_text(json.dumps(tiny.PROMPTS))
    (MADE_IN / "many.json").write_text(json.dumps([f"Story {number}" for number in range(24)]))
    (MADE_IN / "text.txt").write_text(" ".join(tiny.CORPUS[:2]))
    usual = {
        "model.source": str(model),
        "backend": "onnxruntime",
        "hardware": "cpu",
        "limits.max_batch_size": 2,
        "prompts.file": f"{MADE_IN}/prompts.json",
        "generation.max_new_tokens": 8,
        "cache_dir": f"{MADE_IN}/cache",
    }
    (MADE_IN / "usual.yaml").write_text("".join(f"{key}: {value}\n" for key, value in usual.items()))


def make_artifacts():
    import pytest

    from tests.machines import Machine

    call(USUAL, "parallel=tp2", f"evaluate.text={MADE_IN}/text.txt", f"output_dir={MADE_IN}/finished")
    finished = only(MADE_IN / "finished/runs")
    (MADE_IN / "baseline").mkdir()
    for name in ("result.json", "plan.json"):
        shutil.copy(finished / name, MADE_IN / "baseline")
    for server in ("openai", "triton"):
        call("export", finished, f"serve={server}", f"serve.export_dir={MADE_IN}/exports/{server}", "output_dir=out")
    leader = ["backend=trtllm", "hardware=l4", "serve=triton", f"serve.export_dir={MADE_IN}/exports/trtllm"]
    call("export", USUAL, *leader, "dtype=float32")

    # Random weights lose more to rounding than trained ones.
    lenient = ["evaluate.min_top1_agreement=0", "evaluate.max_kl=100", "select.max.kl=1e-6"]
    call("-m", USUAL, "dtype=float32,int8,int4", *lenient, f"output_dir={MADE_IN}/sweep")
    interrupt()

    with pytest.MonkeyPatch.context() as patch:
        Machine(Path("machine").absolute(), patch)("l4")
        gpu = ["backend=tensorrt", "hardware=auto", "dtype=float32", "limits.max_seq_len=96"]
        call("run", USUAL, *gpu, f"output_dir={MADE_IN}/tensorrt", f"cache_dir={MADE_IN}/tensorrt/cache")


def make_drafted_deployment():
    """A tracked run with a draft, its export, and a verification of the server that the export starts."""
    from tests import servers

    place = MADE_IN / "drafted"
    tracking = ["track=mlflow", f"track.uri=sqlite:///{MADE_IN}/scratch/mlflow.db", "track.timeout_s=600"]
    labels = ["name=drafted", "tags.team=search"]
    call(USUAL, "speculate=self", "generation.max_new_tokens=16", *tracking, *labels, f"output_dir={place}")
    run, export = only(place / "runs"), MADE_IN / "exports/drafted"
    assert read(run / "tracking.json")["delivered"]
    call("export", run, f"serve.export_dir={export}", "output_dir=out")
    copy = shutil.copytree(export, "started")  # a server writes its record inside its export
    env = os.environ | {"PIPELINE": servers.program()}
    with servers.serving(executable=[f"{copy}/launch.sh"], env=env) as server:
        call("verify", run, server.where["url"], f"output_dir={MADE_IN}/verified")


def interrupt():
    work = [f"prompts.file={MADE_IN}/many.json", "generation.max_new_tokens=32", "generation.ignore_eos=true"]
    words = ["run", USUAL, *work, "limits.max_batch_size=1"]
    with subprocess.Popen([sys.executable, "-m", "pipeline", *words, f"output_dir={MADE_IN}/interrupted"]) as driver:
        partial = MADE_IN / "interrupted/latest/generations.partial.jsonl"
        while driver.poll() is None and not (partial.exists() and partial.read_bytes().count(b"\n") >= 2):
            time.sleep(0.001)
        driver.send_signal(signal.SIGINT)
    assert driver.returncode == 130
    call(*words)
    assert len(rows(partial.parent, partial.name)) < len(rows("outputs/latest"))
    shutil.copy("outputs/latest/generations.jsonl", MADE_IN / "interrupted/uninterrupted.jsonl")


def neutral(name, content):
    """Without this machine's paths and name. Files that a manifest covers have none, and are only checked."""
    host = re.escape(socket.gethostname()).encode()
    if name.endswith((".json", ".log")) or "lock" in name:
        content = re.sub(rb"\bon " + host + rb"\b", b"on host", content.replace(sys.prefix.encode(), b"/venv"))
    private = (sys.prefix, f"{Path.home()}/", f'"{socket.gethostname()}"')
    assert not any(word.encode() in content for word in private), name
    return content


def pack():
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:xz") as archive:
        for path in sorted(MADE_IN.rglob("*")):
            entry = tarfile.TarInfo(str(path.relative_to(MADE_IN)))  # with no owner and no time
            # An export's wheel is the release's source, which git has.
            if entry.name.startswith(("source", "scratch")) or path.suffix == ".whl":
                continue
            entry.mode, content = path.stat().st_mode & 0o755, b""
            if path.is_symlink():
                entry.type, entry.linkname = tarfile.SYMTYPE, os.path.relpath(path.resolve(), path.parent)
            elif path.is_dir():
                entry.type = tarfile.DIRTYPE
            else:
                content = neutral(entry.name, path.read_bytes())
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return packed.getvalue()


def keys():
    cpu, ours = BACKENDS["onnxruntime"], f"model={MADE_IN}/model"
    plans = {path.name: [f"model={path}", "model.weights=random", *cpu] for path in sorted(MADE_IN.glob("shapes/*"))}
    for preset in ("baichuan13b", "chatglm2", "llama3_8b", "llama7b", "mistral7b", "qwen2_7b", "qwen3_8b"):
        plans[preset] = [f"model={preset}", "model.weights=random", "backend=trtllm", "hardware=h100"]
    for name, backend in BACKENDS.items():
        plans[name] = [ours, *backend]
        if name in ("onnxruntime", "rtx", "trtllm"):
            plans[f"{name}-beams"] = [ours, *backend, "generation.num_beams=3", "parallel=tp2pp2", "dtype=bf16"]
            for dtype in ("int8", "int4"):
                plans[f"{name}-{dtype}"] = [f"model={MADE_IN}/shapes/llama", "model.weights=random", *backend]
                plans[f"{name}-{dtype}"].append(f"dtype={dtype}")
    plans["int4-round"] = [ours, *cpu, "dtype=int4", "dtype.method=round", "dtype.group_size=16"]
    found = {}
    for name, words in plans.items():
        words = [*words, "limits.max_batch_size=2"]  # `auto` follows the machine's memory
        plan = pipeline.plan(words)
        found[name] = {
            "overrides": words,
            "checkpoint": plan.stages["convert"].key,
            "engine": plan.stages["build"].key,
            "versions": plan.engine.versions,
            "options": plan.engine.options,
        }
    return {"libraries": {name: version(name) for name in ("onnxruntime", "torch", "transformers")}, "plans": found}


def accepted(kind):
    """A setting's keywords, and the ends of its range."""
    from msgspec import inspect as types

    match kind:
        case types.UnionType():
            return [value for member in kind.types for value in accepted(member)]
        case types.LiteralType():
            return list(kind.values)
        case types.BoolType():
            return [True, False]
        case types.IntType() | types.FloatType():
            return [end for end in (kind.ge, kind.le) if end is not None]
    return []


def interface():
    """The lists come from the revision's internals, which the tests cannot use."""
    from msgspec.inspect import type_info

    from pipeline.cli.command_line import EXIT_CODES
    from pipeline.cli.commands import COMMANDS
    from pipeline.cli.flags import FLAGS
    from pipeline.config.keys import KEYS, flatten
    from pipeline.config.locations import Locations
    from pipeline.config.schema import GROUPS
    from tests import servers

    finished, sweep = only(MADE_IN / "finished/runs"), only(MADE_IN / "sweep/sweeps")
    defaults = flatten(json.loads(call("--cfg", "job", "--json")))
    app = (MADE_IN / "source/pipeline/serve/openai/endpoint.py").read_text()
    routes = {}
    with servers.serving(finished) as server:
        for path, method in re.findall(r'"(/\S+)": \("(GET|POST)"', app):
            route, body = f"{method} {path.replace('{name:path}', 'model')}", BODIES.get(path)
            routes[route] = {"body": body, "fields": sorted(answer_fields(server.root, route, body))}
    printed = {
        "serve": server.where,
        "plan": json.loads(call("plan", "--json", USUAL, "parallel=tp2", f"evaluate.text={MADE_IN}/text.txt")),
        "replay": json.loads(call("replay", finished, "--json")),
        "report": json.loads(call("report", sweep, "--json")),
        "result.json": read("outputs/latest/result.json"),
        "generations.jsonl": rows("outputs/latest"),
    }
    printed["replay"]["differences"] = {}  # they depend on the machine

    names = [f"{module}:{name}" for module, listed in NAMES.items() for name in listed.split()]
    observer = "pipeline.api:Observer"
    names += [f"{observer}.{name}" for name in vars(named(observer)) if not name.startswith("_")]
    for script in MADE_IN.glob("exports/**/*.py"):
        names += map(":".join, re.findall(r"from (pipeline\S*) import (\w+)", script.read_text()))
    found = results(MADE_IN)
    expressions = [f"{owner}.{name}" for owner, listed in ATTRIBUTES.items() for name in listed.split()]
    return {
        "commands": list(COMMANDS),
        "flags": {name: bool(flag.metavar) for flag in FLAGS.values() for name in (flag.name, flag.short) if name},
        "exit_codes": EXIT_CODES,
        "settings": {
            key: {"default": defaults[key], "accepts": accepted(type_info(kind))} for key, kind in KEYS.items()
        },
        "presets": {group: list(Locations([]).options(group)) for group in (*GROUPS, "recipe")},
        "routes": routes,
        "fields": {name: sorted(fields(value)) for name, value in printed.items()},
        "names": {name: None if isinstance(named(name), type) else parameters(named(name)) for name in names},
        "attributes": {expression: kind_of(expression, found) for expression in expressions},
    }


if __name__ == "__main__":
    (revision,) = sys.argv[1:]
    main(revision)
