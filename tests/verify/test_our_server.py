"""`pipeline verify` against our own server, which states its engine and is allowed no drift."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests import servers
from tests.conftest import command
from tests.verify.others import as_vllm, relayed
from tests.verify.test_verify import SHORT, verified
from tests.verify.test_verify import model as model

pytestmark = pytest.mark.long
SETTINGS = ["prompts.system=Hi", "generation.temperature=0.7", "generation.repetition_penalty=1.2"]


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    """A sampled int8 run, and its server."""
    place, env = tmp_path_factory.mktemp("served"), servers.environment(tmp_path_factory)
    command("run", model.override, *SHORT, *SETTINGS, "dtype=int8", cwd=place, env=env)
    run = (place / "outputs/latest").resolve()
    with servers.serving(run, folder=place, env=env) as server:
        yield run, server


def finding(said, check):
    return next(each for each in said["verification"]["findings"] if each["check"] == check)


def stating(part=None, **fields):
    """Edits the engine that a model card states."""

    def edit(card):
        (card["engine"][part] if part else card["engine"]).update(fields)
        return card

    return edit


def with_one_token_changed(run):
    copy = Path(shutil.copytree(run, "changed"))
    rows = [json.loads(line) for line in (copy / "generations.jsonl").read_text().splitlines()]
    rows[0]["token_ids"][-1] += 1
    rows[0]["text"] += "!"
    (copy / "generations.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return copy


def test_the_runs_own_server_passes_every_check_and_so_does_its_export(cli, served):
    run, server = served
    outcomes = verified(cli, run, server.root)[0]
    checks = {"engine", "logprobs", "probes", "answers", "prompts", "defaults", "length", "limits"}
    assert outcomes == dict.fromkeys(checks, "ok")
    cli("export", run, "serve.export_dir=export")
    assert verified(cli, "export", server.root)[0] == dict.fromkeys(checks - {"answers"}, "ok")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"dtype": "int4"}, "another dtype"), ({"adapter": "0123"}, "another adapter"), ({"key": "0"}, "another engine")],
)
def test_the_stated_key_dtype_and_adapter_are_compared(cli, served, fields, cause):
    run, server = served
    with relayed(server, stating(**fields)) as url:
        assert verified(cli, run, url, code=3)[1] == {cause}


def test_a_run_of_another_dtype_fails_and_says_which(cli, model, served):
    cli("run", model.override, *SHORT, *SETTINGS, "dtype=int4")
    _, causes, said = verified(cli, "outputs/latest", served[1].root, code=3)
    assert causes == {"another dtype"}
    assert "int8 there, int4 in the run" in finding(said, "engine")["text"]


def test_one_changed_token_fails_the_same_engine_but_not_one_on_another_device(cli, served):
    run, server = with_one_token_changed(served[0]), served[1]
    assert verified(cli, run, server.root, code=3)[0]["answers"] == "differs"
    for name in ("device", "llvmlite version"):
        with relayed(server, stating("runtime", **{name: "another"})) as url:
            assert f"{name}: another there" in finding(verified(cli, run, url)[2], "engine")["text"]


def test_an_engine_that_rounds_by_its_batch_is_allowed_its_dtypes_drift(cli, served):
    def round_by_batch(body, answer):
        if len(answer.get("choices", ())) > 2:
            answer["choices"][0]["logprobs"]["token_logprobs"][1] -= 0.01
        return answer

    with relayed(served[1], edit_answer=round_by_batch) as url:
        verified(cli, with_one_token_changed(served[0]), url)


def test_log_probabilities_may_not_drift_on_the_same_engine(cli, served):
    def shift(body, answer):
        if body.get("echo"):
            for choice in answer["choices"]:
                choice["logprobs"]["token_logprobs"][1] -= 0.05
        return answer

    run, server = served
    with relayed(server, edit_answer=shift) as url:
        assert verified(cli, run, url, code=3)[0]["logprobs"] == "differs"
    with relayed(server, as_vllm, shift) as url:
        verified(cli, run, url)


@pytest.mark.parametrize(("shift", "code", "outcome"), [(0.05, 0, "ok"), (50, 3, "differs")])
def test_a_busy_engine_that_scores_by_its_batch_is_allowed_its_dtypes_drift(cli, served, shift, code, outcome):
    def score_by_batch(body, answer):
        if body.get("echo"):
            answer["choices"][0]["logprobs"]["token_logprobs"][1] -= shift * len(answer["choices"])
        return answer

    with relayed(served[1], edit_answer=score_by_batch) as url:
        assert verified(cli, served[0], url, code=code)[0]["logprobs"] == outcome


@pytest.mark.parametrize(
    ("own", "check"),
    [
        ("prompts.system=Ho", "defaults"),
        ("generation.temperature=1.5", "defaults"),
        ("generation.frequency_penalty=2", "defaults"),
        ("generation.stop=never said", "defaults"),
        ("generation.max_new_tokens=3", "length"),
    ],
)
def test_a_servers_own_defaults_fail_it(cli, served, own, check):
    with servers.serving(served[0], own) as server:
        outcomes = verified(cli, served[0], server.root, code=3)[0]
        if "stop" not in own:  # the others show in the answers too
            with relayed(server, lambda card: card | {"defaults": None}) as url:
                assert verified(cli, served[0], url, code=3)[0] == outcomes
    assert [name for name, outcome in outcomes.items() if outcome != "ok"] == [check]


def test_an_exports_own_server_has_the_runs_schema_and_bias(cli, model):
    Path("schema.json").write_text(json.dumps({"type": "array", "items": {"type": "integer"}}, indent=1))
    cli("run", model.override, *SHORT, "generation.json_schema=schema.json", "generation.logit_bias.70=2")
    cli("export", "outputs/latest", "serve.export_dir=export")
    with servers.serving(executable=["export/launch.sh"], env=os.environ | {"PIPELINE": servers.program()}) as server:
        for run in ("export", "outputs/latest"):
            assert set(verified(cli, run, server.root)[0].values()) == {"ok"}


def test_the_smallest_engine_is_verified_from_its_export(cli, llama):
    cli("run", llama.override, "prompts.text=W", "generation.max_new_tokens=2", "limits.max_seq_len=6")
    cli("export", "outputs/latest", "serve.export_dir=export")
    with servers.serving("outputs/latest") as server:
        assert set(verified(cli, "export", server.root)[0].values()) == {"ok"}
