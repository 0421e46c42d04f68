"""Exports, and serving or exporting exactly the engine of a run."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from pipeline.store.cache import verify_artifact
from tests import servers, tiny
from tests.problems import find_problem, only_problem
from tests.store.test_store import small_disk
from tests.tool_templates import TEMPLATES
from tests.trtllm import WIDE, short_run
from tests.trtllm import toolchain as toolchain

AWKWARD = "it's a $folder (1)"


def configs(folder):
    """Triton's own schema rejects unknown fields and bare placeholders, but not those within a string."""
    texts = {file.parent.name: file.read_text() for file in folder.glob("models/*/config.pbtxt")}
    assert "${" not in "".join(texts.values())
    assert all(any((folder / "models" / name / "1").iterdir()) for name in texts)
    return {name: text_format.Parse(text, ModelConfig()) for name, text in texts.items()}


def free_ports():
    """Overrides for a script, which cannot take port 0."""
    with socket.create_server(("127.0.0.1", 0)) as http, socket.create_server(("127.0.0.1", 0)) as grpc:
        return [f"serve.port={http.getsockname()[1]}", f"serve.grpc_port={grpc.getsockname()[1]}"]


def test_an_export_carries_its_run_and_serves_once_moved(cli, own_llama):
    run = cli("run", own_llama.override, "generation.temperature=1", "generation.seed=5", "generation.stop=${a}")
    rows, result = run.rows, run.result
    said = json.loads(cli("export", "outputs/latest", "--json").out)
    folder = Path(said["path"]).rename(AWKWARD).absolute()
    assert said["export"] == json.loads((folder / "export.json").read_text())
    assert said["export"]["engine_key"] == result["stages"]["build"]["key"]
    exported = json.loads((folder / "results/result.json").read_text())
    assert (exported["metrics"], exported["status"], run.result) == (result["metrics"], "ok", result)
    assert (said["export"]["run_status"], said["export"]["skipped_gate"]) == ("ok", False)
    for gone in ("outputs", own_llama.path):
        shutil.rmtree(gone)

    Path("link").symlink_to(folder / "launch.sh")
    with servers.serving(executable=["./link"], env=os.environ | {"PIPELINE": servers.program()}) as server:
        answer = server.post("/v1/completions", prompt=[row["prompt"] for row in rows], max_tokens=64).json()
    assert [choice["text"] for choice in answer["choices"]] == [row["text"] for row in rows]


def test_a_run_gives_its_own_engine_or_a_refusal(cli, refusal, refused, own_llama):
    result = cli("build", own_llama.override, "limits.max_batch_size=3", "serve=triton", "serve.host=0.0.0.0").result
    run, engine = result["run_dir"], Path(result["stages"]["build"]["path"])
    other = cli("build", own_llama.override, "dtype=int8").result["stages"]["build"]["path"]
    epsilon = json.loads((own_llama.path / "config.json").read_text())["rms_norm_eps"]
    tiny.edit_json(own_llama.path / "config.json", rms_norm_eps=0.1)  # the same settings now give another engine

    said = cli("export", run, "serve.export_dir=made").out
    assert "Triton 2.51.0 or later" in said
    assert verify_artifact(Path("made/engine")).files == verify_artifact(engine).files
    assert {name: config.max_batch_size for name, config in configs(Path("made")).items()} == {
        "ensemble": 3,
        "ensemble_unary": 3,
    }
    assert "host: 127.0.0.1" in Path("made/serve.yaml").read_text()  # a record never opens a server to others

    assert "export.json" in refusal("serve", "made")
    only_problem(refused("export", run, "serve.export_dir=made"), key="serve.export_dir", value="made")
    find_problem(refused("export", run, "parallel=tp2"), key="parallel.tp", value=2)
    assert Path(run).name in only_problem(refused("export", run, f"engine={other}"), key=None, fixes=[]).cause
    tiny.edit_json(Path(run, "result.json"), status="below_threshold")
    only_problem(refused("export", run), fixes=[{"serve.skip_gate": True}])
    forced = json.loads(cli("export", run, "serve.skip_gate=true", "--json").out)["export"]
    assert (forced["run_status"], forced["skipped_gate"]) == ("below_threshold", True)
    shutil.rmtree(engine)
    said = refusal("serve", run)
    assert (str(engine) in said, "config" in said, "pipeline replay" in said) == (True, True, False)
    tiny.edit_json(own_llama.path / "config.json", rms_norm_eps=epsilon)
    assert f"`pipeline replay {run}`" in refusal("serve", run)
    assert "no engine" in refusal("export", cli("convert", own_llama.override).result["run_dir"])


def test_an_export_is_not_put_inside_the_engine_that_it_copies(cli, refused, llama):
    engine = shutil.copytree(cli("build", llama.override).result["stages"]["build"]["path"], "engine")
    for key in ("serve.export_dir", "output_dir"):
        only_problem(refused("export", f"engine={engine}", f"{key}=engine/made"), key=key, value="engine/made")


def test_an_export_that_fills_the_disk_says_so_and_leaves_no_folder(cli, llama):
    with small_disk("exports", 100):
        said = cli("export", llama.override, "serve.export_dir=exports/made", code=1).err
        assert list(Path("exports").iterdir()) == []
    assert (said.count("No space left on device"), "serve.export_dir" in said, "[" in said) == (1, True, False)


@pytest.mark.parametrize(("layout", "ranks", "built_here"), [("tp1", 1, True), ("tp2pp2", 4, False)])
def test_a_trtllm_repository_has_the_engines_ranks_and_limits(cli, request, tmp_path, layout, ranks, built_here):
    model = tiny.native(tmp_path / "model", "llama", **WIDE, num_hidden_layers=2)
    if built_here:
        request.getfixturevalue("toolchain")
    asked = ["backend=trtllm", f"parallel={layout}", "limits.max_batch_size=6", "generation.num_beams=3"]
    asked.append("generation.length_penalty=0")
    cli("export", model.override, *asked, "serve=triton", *free_ports(), "serve.export_dir=made")
    cli("export", model.override, *asked, "serve=triton", "serve.host=0.0.0.0", "serve.export_dir=open")
    folder = Path("made").rename(AWKWARD).absolute()
    engine = configs(folder)["tensorrt_llm"]
    parameters = {key: value.string_value for key, value in engine.parameters.items()}
    assert (engine.backend, engine.max_batch_size, parameters["max_beam_width"]) == ("tensorrtllm", 6, "3")
    assert parameters["max_tokens_in_paged_kv_cache"] == str(6 * 3 * 1024)
    assert {
        parameters[name] for name in ("tokenizer_dir", "xgrammar_tokenizer_info_path", "guided_decoding_backend")
    } == {""}
    assert (folder / "engine").exists() == built_here

    # Under the real mpirun, with a server that only says how it was called.
    server = request.getfixturevalue("toolchain").bin / "tritonserver"
    seen = '"$OMPI_COMM_WORLD_SIZE" "$(ls {}/*.engine | wc -l)" "$@"'.format(parameters["gpt_model_path"])
    server.write_text(f"#!/bin/sh\nprintf '%s\\n' {seen} > {tmp_path}/rank$OMPI_COMM_WORLD_RANK.txt\n")
    server.chmod(0o755)
    keyless = subprocess.run(["open/launch.sh"], capture_output=True, text=True)
    assert (keyless.returncode != 0, "PIPELINE_API_KEY: is needed" in keyless.stderr) == (True, True)
    env = os.environ | {"PIPELINE_API_KEY": "a'b$c", "PYTHON": sys.executable}
    subprocess.run([folder / "launch.sh"], env=env, check=True, timeout=300)
    calls = [file.read_text().splitlines() for file in sorted(tmp_path.glob("rank*.txt"))]
    assert [call[:3] for call in calls] == [[str(ranks), str(ranks), "--model-repository=models"]] * ranks
    assert ["--load-model=tensorrt_llm" in call for call in calls] == [False] + [True] * (ranks - 1)
    assert [word for call in calls for word in call if "a'b$c" in word] == []


@pytest.mark.parametrize(
    ("words", "key", "value"),
    [
        (["backend=trtllm_torch", "serve.host=0.0.0.0"], "serve.host", "0.0.0.0"),
        (["backend=trtllm", "serve=triton", "serve.port=0"], "serve.port", 0),
    ],
)
def test_a_script_that_could_not_keep_to_the_settings_is_refused(refused, llama, words, key, value):
    only_problem(refused("export", llama.override, *words), key=key, value=value)


def test_a_script_that_would_stop_inside_reasoning_is_refused(cli, refused, tmp_path):
    model = tiny.native(tmp_path / "model", "llama", **WIDE)
    tiny.save_tokenizer(model.path, chat_template=TEMPLATES["thinking"])
    asked = ["export", model.override, "backend=trtllm", "generation.stop=x"]
    only_problem(refused(*asked), key="generation.stop", fixes=[{"generation.stop": []}, {"serve": "triton"}])
    cli(*asked, "generation.stop=[]")


@pytest.mark.slow
def test_a_run_that_built_no_engine_is_served_from_its_settings(cli, toolchain, llama):
    row = cli("run", *short_run(llama, "trtllm_torch")).rows[0]
    with servers.serving("outputs/latest") as server:
        asked = {"prompt": row["prompt"], "max_tokens": len(row["token_ids"]), "stream": True}
        events = server.post("/v1/completions", **asked).content.split(b"\n\n")
        assert "".join(json.loads(event[6:])["choices"][0]["text"] for event in events[:-2]) == row["text"]
        error = server.post("/v1/completions", prompt="a", logprobs=1).json()["error"]
        assert (error["param"], error["code"]) == ("logprobs", "unsupported_parameter")
