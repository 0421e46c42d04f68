"""What a run was evaluated with reaches its server, and a sweep's winner proves itself on a fresh machine."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests import agent, containers, servers, tiny
from tests.containers import Image, Manifest
from tests.problems import only_problem
from tests.serve.test_deployment import exported
from tests.serve.test_export import AWKWARD
from tests.verify.test_verify import verified

KEY = "s3cret-of-the-test"


def plan_of(server):
    return json.loads((Path(server.where["logs"]).parent / "plan.json").read_text())


def draft_of(plan):
    return plan["speculation"]["draft"]["stages"]["build"]


@pytest.mark.long
def test_replicas_the_draft_and_the_settings_travel_to_where_no_model_or_cache_is(cli, llama, tmp_path):
    model = agent.tool_model(llama, tmp_path / "models")
    small = shutil.copytree(model.path, tmp_path / "models" / AWKWARD)
    sampled = ["temperature=1.5", "seed=7", "min_p=0.05", "frequency_penalty=1.5", "presence_penalty=0.5"]
    words = [f"generation.{each}" for each in (*sampled, "logit_bias.70=4", "max_new_tokens=12")]
    words += ['prompts.system=Say "${it}", or: no', "prompts.template_args.enable_thinking=false"]
    words += ["speculate=draft", f"speculate.model={small}", "speculate.max_guesses=3"]
    run = cli("run", model.override, *words, "parallel.dp=2", "prefix_reuse=false")
    rows, planned = run.rows, json.loads(Path("outputs/latest/plan.json").read_text())
    shutil.rmtree(tmp_path / "models")

    def check(server):
        """A client that states nothing but the length gets the run's answers."""
        for row in (*rows, rows[0]):
            asked = {"messages": [{"role": "user", "content": row["prompt"]}], "max_tokens": 12}
            answer = server.post("/v1/chat/completions", **asked, return_token_ids=True).json()
            (choice,) = answer["choices"]
            assert (choice["prompt_token_ids"], choice["token_ids"]) == (row["prompt_token_ids"], row["token_ids"])
            assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        plan = plan_of(server)
        assert (plan["replicas"], plan["speculation"]["max_guesses"], plan["prefix_reuse"]) == (2, 3, False)
        assert (draft_of(plan)["key"], plan["generation"]) == (
            draft_of(planned)["key"],
            planned["generation"] | {"max_new_tokens": plan["engine"]["limits"]["max_seq_len"]},
        )
        assert plan["settings"]["prompts.template_args"] == {"enable_thinking": False}
        return Path(draft_of(plan)["path"])

    with servers.serving("outputs/latest") as server:
        assert check(server) == Path(draft_of(planned)["path"])
    folder, export = exported(cli, "outputs/latest")
    assert (export["replicas"], export["draft_key"]) == (2, draft_of(planned)["key"])
    assert str(tmp_path) not in (folder / "serve.yaml").read_text() + (folder / "launch.sh").read_text()
    folder = folder.rename(AWKWARD).absolute()
    shutil.rmtree("outputs")
    with servers.serving(executable=[folder / "launch.sh"], env=os.environ | {"PIPELINE": servers.program()}) as server:
        assert check(server) == folder / "draft"
    assert not Path("outputs/cache").exists()


@pytest.mark.long
def test_a_sweeps_draft_is_counted_and_can_be_dropped_or_changed(cli, refused, llama):
    cli("-m", "build", llama.override, "speculate=ngram,self", "select.objective=engine_size_mib", "parallel.dp=8")
    point = Path("outputs/latest/002").resolve()
    assert exported(cli, "outputs/latest", to="best")[1]["replicas"] == 8
    (whole, export), (bare, without) = exported(cli, point), exported(cli, point, "speculate=off", to="bare")
    assert (without["draft_key"], (bare / "draft").exists()) == (None, False)
    assert export["run"] == f"{point.parent.name}/002"
    assert export["image"] != without["image"]  # or a node would keep the one that it has
    added = Manifest.of(whole).resources("limits")["memory"] - Manifest.of(bare).resources("limits")["memory"]
    assert added >= 8 * sum(file.stat().st_size for file in whole.glob("draft/rank0/*.bin")) - 2**20 > 0
    other = exported(cli, point, "speculate.dtype=int8", to="other")[1]
    assert other["draft_key"] not in (None, export["draft_key"])

    draft = draft_of(json.loads((point / "plan.json").read_text()))["path"]
    both = cli("export", point, f"speculate.engine={draft}", "speculate.dtype=int8")
    assert any("speculate.dtype=int8" in line and "speculate.engine" in line for line in both.out.splitlines())
    only_problem(refused("export", point, f"serve.export_dir={draft}/made"), key="serve.export_dir")
    shutil.rmtree(draft)
    assert draft in only_problem(refused("serve", point), fixes=[{"speculate": "off"}]).cause


@pytest.mark.slow
def test_a_sweeps_winner_starts_in_a_fresh_environment_is_verified_and_calls_a_tool(cli, llama, tmp_path, monkeypatch):
    model = agent.tool_model(llama, tmp_path / "model")
    Path("prompts.json").write_text(json.dumps(tiny.PROMPTS))
    words = [model.override, "prompts.file=prompts.json", "generation.max_new_tokens=12", "limits.max_seq_len=2048"]
    cli("-m", *words, "parallel=tp2", "speculate=self", "evaluate.parity=false", "limits.max_batch_size=1,4")
    sweep = Path("outputs/latest").resolve()
    folder, export = exported(cli, sweep, to=AWKWARD)
    containers.lint(folder)
    for gone in (model.path, "outputs/cache"):
        shutil.rmtree(gone)

    image = Image.build(folder, tmp_path / "image")
    assert not (image.workdir / "results").exists()
    keyless = subprocess.run(image.command, cwd=image.workdir, env=image.env, capture_output=True, text=True)
    assert (keyless.returncode, "PIPELINE_API_KEY" in keyless.stderr) == (2, True), keyless.stderr
    started = {"executable": image.command, "folder": image.workdir, "env": image.env | {"PIPELINE_API_KEY": KEY}}
    with servers.serving("serve.host=127.0.0.1", **started) as server:

        def verify(run, code):
            monkeypatch.setenv("PIPELINE_API_KEY", KEY)
            outcomes, causes, _ = verified(cli, run, server.where["url"], code=code)
            return set(outcomes.values()), causes

        assert server.driver.cmdline()[0].startswith(str(image.root))
        assert verify(sweep, 0) == ({"ok"}, set())
        assert verify(folder, 0) == ({"ok"}, set())
        (loser,) = (point for point in sweep.glob("00?") if not export["run"].endswith(point.name))
        if export["limits"]["max_batch_size"] == 1:
            assert "another limit" in verify(loser, 3)[1]
        else:  # the same engine, and it takes all that the loser did
            assert verify(loser, 0) == ({"ok"}, set())
        agent.assert_an_agent_calls_its_tool(server.where["url"], api_key=KEY)
    written = (file for place in (Path("outputs"), image.root / "tmp") for file in place.rglob("*") if file.is_file())
    assert [file for file in written if KEY.encode() in file.read_bytes()] == []
