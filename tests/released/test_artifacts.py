"""What each release wrote still opens, and gives the tokens that it recorded."""

import hashlib
import json
import os
import re
import runpy
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

import pipeline
from pipeline.store.digests import key_fields
from tests import servers, tiny
from tests.conftest import command
from tests.released.golden import MADE_IN, RELEASES, only, pinned, read, rows, unpack

PLANS = pinned(RELEASES[0], "keys.json")["plans"]  # each release has pinned the same ones
OUR_VERSIONS = ("format", "builder")  # an engine's other versions are those of installed libraries


def assert_serves(server, recorded):
    for row in recorded:
        messages = [{"role": "user", "content": row["prompt"]}]
        (choice,) = server.post("/v1/chat/completions", messages=messages, return_token_ids=True).json()["choices"]
        assert (choice["token_ids"], choice["message"]["content"]) == (row["token_ids"], row["text"])


def length_of_the_run(release):
    """The overrides that cap a server's answers as the run's were. The first release wrote that into its exports."""
    return [] if release == "a57f64b" else ["generation.max_new_tokens=8"]


def engine_of(run):
    return read(run / "result.json")["stages"]["build"]["path"]


def test_a_run_replays(cli, finished):
    outcome = cli("replay", finished, "--json")
    said = json.loads(outcome.out)
    assert said["same_tokens"] is True
    assert outcome.rows == rows(finished)
    assert outcome.result["world_size"] == 2
    assert outcome.result["model"] == read(finished / "result.json")["model"]
    assert not said["differences"].keys() & read(finished / "request.json")["settings"].keys()


def test_a_run_replays_once_its_cache_is_gone(cli, golden, finished):
    (golden / "cache").rename(golden / "gone")
    outcome = cli("replay", finished, "evaluate=none")
    assert outcome.statuses[:2] == ["done", "done"]
    assert outcome.rows == rows(finished)


def test_the_cache_is_reused(cli, release, golden, finished):
    libraries = pinned(release, "keys.json")["libraries"]
    if any(version(name).partition("+")[0] != then.partition("+")[0] for name, then in libraries.items()):
        pytest.skip(f"the release's cache is keyed by {libraries}")

    def artifacts():
        return {path: path.stat().st_mtime_ns for path in golden.glob("cache/*/*/*")}

    before = artifacts()
    assert {path.parts[-3] for path in before} >= {"checkpoints", "engines", "references"}
    outcome = cli(f"recipe={finished}/config.yaml", "output_dir=outputs")
    assert outcome.statuses == ["cached", "cached", "done", "done"]
    if version("torch") == libraries["torch"]:  # a reference's key also tells +cpu from +cu130
        assert artifacts() == before
    assert outcome.rows == rows(finished)


def test_an_interrupted_run_resumes(cli, golden):
    run, expected = only(golden / "interrupted/runs"), rows(golden / "interrupted", "uninterrupted.jsonl")
    kept = [row | {"text": "from the release"} for row in rows(run, "generations.partial.jsonl")]
    assert 0 < len(kept) < len(expected)
    (run / "generations.partial.jsonl").write_text("".join(json.dumps(row) + "\n" for row in kept))
    command("resume", run, executable=(sys.executable, "-P", "-m", "pipeline"))  # as a queued job.sbatch has it
    assert rows(run) == kept + expected[len(kept) :]
    assert read(run / "result.json")["status"] == "ok"


def test_a_sweep_is_reported_and_resumed(cli, golden):
    sweep = only(golden / "sweep/sweeps")
    results = {path: path.read_bytes() for path in sweep.glob("*/result.json")}
    summary = (sweep / "summary.csv").read_text()
    for name in ("report", "resume"):
        said = json.loads(cli(name, sweep, "--json").out)
        assert [run["status"] for run in said["runs"]] == ["ok"] * 3
        assert said["best"] == 1  # only float32 meets the sweep's own bound
        assert Path(said["path"], "summary.csv").read_text().count("\n") == summary.count("\n")
    assert {path: path.read_bytes() for path in results} == results


def test_runs_of_every_kind_are_compared(cli, golden, finished):
    runs = [finished, golden / "interrupted/latest", golden / "tensorrt/latest", golden / "sweep/latest/003"]
    said = json.loads(cli("report", *runs, "--json").out)
    assert [run["status"] for run in said["runs"]] == ["ok", "interrupted", "ok", "ok"]


@pytest.mark.parametrize("point", ["002", "003"], ids=["int8", "int4"])
def test_a_quantized_engine_runs(cli, golden, point):
    """Processors round integer products differently, so its distance from the reference is held, not its tokens."""
    run = golden / "sweep/latest" / point
    outcome = cli("replay", run, f"engine={engine_of(run)}", "evaluate.speed=false")
    assert outcome.result["metrics"]["kl"] == pytest.approx(read(run / "result.json")["metrics"]["kl"], rel=0.5)


def test_every_artifact_is_inspected_and_listed(cli, golden):
    for cache in (golden / "cache", golden / "tensorrt/cache"):
        folders = [*cache.glob("checkpoints/*"), *cache.glob("engines/*")]
        for folder in folders:
            shown = json.loads(cli("inspect", folder, "--json").out)
            assert shown.items() >= read(folder / "manifest.json").items()
            assert folder.name in cli("inspect", folder).out
        listed = json.loads(cli("cache", "list", f"cache_dir={cache}", "--json").out)
        understood = {each["key"] for each in listed if "damaged" not in each["summary"]}
        assert understood >= {folder.name for folder in folders} != set()


def test_an_engine_runs_without_its_model(cli, golden, finished):
    (golden / "model").rename(golden / "gone")
    work = [f"prompts.file={golden}/prompts.json", "generation.max_new_tokens=8"]
    assert cli("run", f"engine={engine_of(finished)}", *work).rows == rows(finished)


def test_a_tensorrt_engine_runs(cli, machine, golden):
    run, gpu = golden / "tensorrt/latest", machine("l4")
    work = [f"prompts.file={golden}/prompts.json", "generation.max_new_tokens=8"]
    assert cli("run", f"engine={engine_of(run)}", *work).rows == rows(run)
    assert gpu.events("execute")
    assert not gpu.events("build")


def test_a_run_is_served(finished):
    """The first release took an answer's default length from the run, so it is given again."""
    with servers.serving(finished, "generation.max_new_tokens=8") as server:
        assert_serves(server, rows(finished))


@pytest.mark.long
def test_a_sweeps_best_point_is_exported_and_verified(cli, refusal, release, golden):
    cli("export", golden / "sweep/latest", "serve.export_dir=made", "serve.export_answers=true")
    with servers.serving(executable=["made/launch.sh"], env=os.environ | {"PIPELINE": servers.program()}) as server:
        for run in (golden / "sweep/latest", golden / "finished/latest", "made"):
            assert "The endpoint agrees with the run." in cli("verify", run, server.where["url"]).out
        released_export = ["verify", golden / "exports/openai", server.where["url"]]
        if release == "a57f64b":  # its exports have no plan
            assert "Give the run itself" in refusal(*released_export)
        else:
            assert "The endpoint agrees with the run." in cli(*released_export).out


def test_an_export_starts_from_its_own_script(release, golden):
    export = (golden / "exports/openai").rename("export").absolute()
    golden.rename("gone")
    env = os.environ | {"PIPELINE": servers.program()}
    with servers.serving(*length_of_the_run(release), executable=[export / "launch.sh"], env=env) as server:
        assert_serves(server, rows(export / "results"))


def test_a_triton_exports_settings_are_read(golden):
    export, env = golden / "exports/triton", os.environ | {"PIPELINE": servers.program()}
    serve = json.loads(command("--cfg", "job", "--json", executable=[export / "launch.sh"], env=env).out)["serve"]
    assert (serve["name"], serve["repository"]) == ("triton", str(export / "models"))


@pytest.mark.slow
def test_a_triton_export_starts_from_its_own_script(release, golden):
    command("install-triton")
    export, env = golden / "exports/triton", os.environ | {"PIPELINE": servers.program()}
    with servers.serving(*length_of_the_run(release), executable=[export / "launch.sh"], env=env) as server:
        for row in rows(export / "results"):
            answer = server.post("/v2/models/ensemble/generate", text_input=row["prompt"]).json()
            assert answer["output_ids"] == row["token_ids"]


def test_a_trtllm_exports_text_model_reaches_its_engine(golden, finished, monkeypatch):
    """Its model.py is the release's, and imports the installed package. Triton's side is played here."""
    row, asked = rows(finished)[0], []

    def tensor(name, array):
        return SimpleNamespace(name=lambda: name, as_numpy=lambda: np.array(array))

    def request(model_name, inputs, **_):
        asked.append((model_name, {each.name(): each.as_numpy().tolist() for each in inputs}))
        outputs = [tensor("output_ids", [[row["token_ids"]]]), tensor("sequence_length", [[len(row["token_ids"])]])]
        response = SimpleNamespace(has_error=lambda: False, output_tensors=lambda: outputs)
        return SimpleNamespace(exec=lambda decoupled: [response])

    triton = SimpleNamespace(Tensor=tensor, InferenceRequest=request)
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", triton)
    folder = golden / "exports/trtllm/models/ensemble/1"
    message = {"id": 7, "inputs": {"text_input": [[row["prompt"]]]}, "parameters": {}, "decoupled": True}
    with runpy.run_path(str(folder / "model.py"))["_connect"](folder) as relay, relay.makefile("rb") as lines:
        relay.settimeout(60)
        relay.sendall(json.dumps(message).encode() + b"\n")
        reply = json.loads(lines.readline())
    assert (reply["id"], reply["outputs"]["text_output"]) == (7, [[row["text"]]])
    assert (asked[0][0], asked[0][1]["input_ids"]) == ("tensorrt_llm", [row["prompt_token_ids"]])


def test_a_baseline_still_gates(cli, golden):
    asked = [f"recipe={golden}/usual.yaml", "parallel=tp2", f"evaluate.text={golden}/text.txt"]
    # Speed is compared only on the same processor, so the baseline is given this one's name.
    here = json.loads(cli("plan", "--json", *asked).out)["evaluation"]["conditions"]["speed"]["hardware.name"]
    assert re.fullmatch(r"\d+ cores of .+", here)
    evaluation = read(golden / "baseline/plan.json")["evaluation"]
    evaluation["conditions"]["speed"]["hardware.name"] = here
    tiny.edit_json(golden / "baseline/plan.json", evaluation=evaluation)

    untimed = "evaluate.tolerances={ttft_ms:1e6,tpot_ms:1e6,output_tokens_per_s:1,peak_memory_mib:10}"
    checks = cli(*asked, f"evaluate.baseline={golden}/baseline", untimed).result["checks"]
    compared = {check["metric"]: check["baseline"] for check in checks if "baseline" in check}
    assert compared.keys() >= {"top1_agreement", "kl", "perplexity", "ttft_ms", "output_tokens_per_s"}
    assert compared.items() <= read(golden / "baseline/result.json")["metrics"].items()


def test_a_runs_folder_is_a_baseline_for_the_answers_too(cli, golden, finished):
    asked = [f"recipe={golden}/usual.yaml", "parallel=tp2", "evaluate.speed=false", f"evaluate.baseline={finished}"]
    metrics = cli(*asked, "evaluate.tolerances.changed_answers=0").result["metrics"]
    assert (metrics["changed_answers"], metrics["compared_answers"]) == (0, len(rows(finished)))


@pytest.fixture(scope="module")
def models(tmp_path_factory, release):
    return unpack(tmp_path_factory.mktemp("golden"), release)


@pytest.mark.parametrize("name", PLANS)
def test_a_plan_has_the_keys_that_it_had(models, release, name):
    then = pinned(release, "keys.json")["plans"][name]
    plan = pipeline.plan([word.replace(str(MADE_IN), str(models)) for word in then["overrides"]])
    assert plan.stages["convert"].key == then["checkpoint"]
    key, engine = plan.stages["build"].key, msgspec.to_builtins(key_fields(plan.engine))
    if key and engine["versions"] != then["versions"]:
        # A new library, or a new builder for a GPU, rightly changes the key. Nothing else about the engine may.
        ours = [[versions[name] for name in OUR_VERSIONS] for versions in (engine["versions"], then["versions"])]
        if ours[0] != ours[1]:
            assert engine["backend"] in ("tensorrt", "trtllm")
            assert key != then["engine"]
            engine["options"] = then["options"]
        engine["versions"] = then["versions"]
        key = hashlib.sha256(msgspec.json.encode(engine, order="sorted")).hexdigest()[:16]
    assert key == then["engine"]
