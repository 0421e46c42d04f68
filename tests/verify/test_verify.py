"""`pipeline verify`, against our own server and stand-ins for the two others."""

import copy
import json
import os
import shutil
import socket
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from scipy.stats import binom

from pipeline.verify.drift import Drift, Trace, explains
from pipeline.verify.endpoint import base_url
from tests import servers, tiny
from tests.conftest import command
from tests.verify.others import running

KEY = "s3cret-of-the-test"
OWNERS = pytest.mark.parametrize("owner", ["vllm", "tensorrt_llm"])
SHORT = ["generation.max_new_tokens=12", "limits.max_seq_len=128"]


@pytest.fixture(scope="module")
def model(llama, tmp_path_factory):
    return servers.chatty(llama, tmp_path_factory.mktemp("chatty"))


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    place = tmp_path_factory.mktemp("recorded")
    (place / "prompts.json").write_text(json.dumps(tiny.PROMPTS))
    words = [model.override, *SHORT, "prompts.file=prompts.json", "prompts.system=Hi"]
    command("run", *words, cwd=place, env=servers.environment(tmp_path_factory))
    return (place / "outputs/latest").resolve()


def verified(cli, *words, code=0):
    """Each check's outcome, the causes, and all the rest."""
    said = json.loads(cli("verify", *words, "--json", code=code).out)
    findings = said["verification"]["findings"]
    causes = {each["cause"] for each in findings} - {None}
    return {each["check"]: each["outcome"] for each in findings}, causes, said


def changed(model, noise=0.0, dtype=torch.float32):
    torch.manual_seed(0)
    other = copy.deepcopy(model.model)
    for weight in other.parameters():
        weight.data += noise * torch.randn_like(weight)
    return replace(model, model=other.to(dtype))


@OWNERS
@pytest.mark.sample("tensorrt")
def test_the_same_model_agrees_and_what_is_not_reported_is_skipped(cli, run, model, owner):
    with running(owner, model, max_model_len=128, default_penalty=1.5) as other:
        outcome = cli("verify", run, other.url)
    assert "the same for 4 of 4" in outcome.out
    assert "agrees with the run, as far as it was checked. Skipped: other limits" in outcome.out
    assert ("the same tokens for" in outcome.out) == (owner == "vllm")
    assert not Path("outputs/latest").exists()


@OWNERS
@pytest.mark.parametrize(
    ("fault", "check", "cause"),
    [
        ({"template": "Be brief. " + tiny.TEMPLATE}, "prompts", "another template"),
        ({"noise": 0.05}, "answers", "other weights"),
        ({"max_model_len": 100}, "limits", "another limit"),
        ({"max_tokens": 5}, "answers", "another limit"),
        ({"forced_penalty": 5.0}, "answers", None),
    ],
    ids=["template", "weights", "sequence", "cap", "penalty"],
)
@pytest.mark.sample("template-vllm|weights-tensorrt")
def test_a_fault_is_found_and_named_alone(cli, run, model, owner, fault, check, cause):
    settings = {"max_model_len": 128} | fault
    with running(owner, changed(model, settings.pop("noise", 0.0)), **settings) as other:
        outcomes, causes, said = verified(cli, run, other.url + "/v1/", code=3)
    assert [name for name, outcome in outcomes.items() if outcome == "differs"] == [check]
    # Only scores can tell a penalty from other weights.
    assert causes == {cause or ("other decoding" if owner == "vllm" else "other weights")}
    assert said["result"]["status"] == "below_threshold"


@OWNERS
@pytest.mark.long
def test_a_narrow_dtypes_drift_is_allowed_for_and_other_weights_are_not(cli, model, owner, tmp_path):
    model = replace(changed(model, dtype=torch.bfloat16), path=Path(shutil.copytree(model.path, tmp_path / "half")))
    model.model.save_pretrained(model.path)  # as most are published
    Path("prompts.json").write_text(json.dumps(tiny.PROMPTS + tiny.CORPUS[:4]))
    words = ["run", model.override, "prompts.file=prompts.json", "limits.max_seq_len=128"]
    wide, narrow = (
        cli(*words, "generation.max_new_tokens=24", f"dtype={d}").result["run_dir"] for d in ("fp32", "bf16")
    )
    with running(owner, model, max_model_len=128) as other:
        outcomes, _, said = verified(cli, narrow, other.url)
        assert (outcomes["answers"], bool(said["verification"]["differences"])) == ("ok", True)
        assert verified(cli, wide, other.url, code=3)[1] == {"a narrower dtype" if owner == "vllm" else "other weights"}
        verified(cli, wide, other.url, "dtype=bf16")
    with running(owner, changed(model, 0.02, torch.bfloat16), max_model_len=128) as other:
        assert verified(cli, narrow, other.url, "evaluate.max_prompts=4", code=3)[1] == {"other weights"}


def test_drift_is_judged_by_the_binomial_tail():
    for places in (10, 200, 5000):
        most = int(binom.isf(0.01, places, 0.03))
        assert [explains(Drift(0.03, 1), [Trace(places, n)]) for n in (most, most + 1)] == [True, False]
    assert [explains(Drift(0.03, 1), [Trace(200, 1, (gap,))]) for gap in (0.9, 1.1)] == [True, False]


@OWNERS
@pytest.mark.long
def test_another_servers_sampling_is_skipped_and_its_beams_are_asked_for(cli, model, owner):
    with running(owner, model, max_model_len=128) as other:
        cli("run", model.override, *SHORT, "generation.temperature=2")
        assert verified(cli, "outputs/latest", other.url)[0]["answers"] == "skipped"
        cli("run", model.override, *SHORT, "generation.num_beams=3", "prompts.chat=false")
        assert verified(cli, "outputs/latest", other.url)[0]["answers"] == "ok"


@pytest.mark.long
def test_a_prompt_with_another_days_date_is_sent_as_the_run_had_it(cli, model, tmp_path):
    dated = replace(model, path=Path(shutil.copytree(model.path, tmp_path / "dated")))
    tiny.save_tokenizer(dated.path, chat_template="{{ strftime_now('%d %B %Y') }}" + tiny.TEMPLATE)
    cli("run", dated.override, *SHORT, "prompts.date=2020-05-01")
    with running("vllm", dated, max_model_len=128) as other:
        outcomes = verified(cli, "outputs/latest", other.url)[0]
    assert (outcomes["prompts"], outcomes["answers"]) == ("skipped", "ok")


@pytest.mark.long
def test_timed_prompts_never_repeat_and_only_what_was_seen_is_reported(cli, run, model):
    scenario = ["evaluate.input_len=9", "evaluate.output_len=4", "evaluate.requests=3", "evaluate.repeats=2"]
    with running("tensorrt_llm", model) as other:
        each = verified(cli, run, other.url, *scenario)[2]["result"]["metrics"]
        other.tokens_per_event = 2
        paired = verified(cli, run, other.url, *scenario)[2]["result"]["metrics"]
        timed = [tuple(body["prompt"]) for body in other.bodies if body.get("stream")]
        other.tokens_per_event = 4
        outcomes, _, said = verified(cli, run, other.url, *scenario, code=1)
    assert len(set(timed)) == len(timed) == 2 * (3 + 2 * 3)
    assert [each[name] for name in ("requests", "input_tokens", "output_tokens", "speed_passes")] == [3, 27, 12, 2]
    assert ("itl_ms" in each, "itl_ms" in paired, "tpot_ms" in paired) == (True, False, True)
    assert (outcomes["speed"], "ttft_ms" in said["result"]["metrics"]) == ("skipped", False)


def test_what_cannot_be_asked_is_refused_without_the_key(cli, refusal, run, model, monkeypatch):
    def refused(*words, key=None):
        monkeypatch.setenv("PIPELINE_API_KEY", key or "")
        said = refusal("verify", *words)
        assert KEY not in said
        return said

    with running("vllm", model, key="another", names=("a", "b")) as other:
        assert "answered 401: Incorrect API key provided: ***. Check PIPELINE_API_KEY" in refused(
            run, other.url, key=KEY
        )
        assert "has 2 models: a, b. Try serve.model_name=a" in refused(run, other.url, key="another")
        assert "redirects" in refused(run, f"{other.url}/moved", key="another")
        assert "did not answer in OpenAI's form" in refused(run, f"{other.url}/page")
        for url in (other.url.replace("//", f"//me:{KEY}@"), f"{other.url}/v1?key={KEY}"):
            assert "would be recorded" in refused(run, url)
        assert "no HTTP address" in refused(run, other.url.removeprefix("http://"))
        assert "generation.seed cannot change what the run recorded" in refused(run, other.url, "generation.seed=1")
        assert "exceeds the engine's limits.max_seq_len=128" in refused(run, other.url, "evaluate.input_len=120")
        assert "holds no run's plan and answers" in refused(".", other.url)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "Connection refused" in refused(run, f"http://127.0.0.1:{closed.getsockname()[1]}")


@pytest.mark.long
def test_a_key_that_the_endpoint_gives_back_is_neither_shown_nor_recorded(cli, run, model, monkeypatch):
    monkeypatch.setenv("PIPELINE_API_KEY", key := f'"\\{KEY}')
    with running("tensorrt_llm", model, key=key, names=(f"of {key}",), appended=key) as other:
        outcome = cli("verify", run, other.url, code=3)
    written = "".join(file.read_text() for file in Path("outputs").rglob("*.*"))
    assert ("of ***" in outcome.out, '***"' in written, KEY in outcome.out + outcome.err + written) == (
        True,
        True,
        False,
    )


@pytest.mark.parametrize("root", ["http://127.0.0.1:1", "https://[::1]/models/a"])
def test_an_address_may_be_pasted_with_its_route(root):
    ends = ("", "/", "/v1", "/v1/", "/v1/chat/completions", "/v1/completions/", "/v1/models", "/v1/responses")
    assert {base_url(root + end) for end in ends} == {f"{root}/v1"}


@pytest.mark.long
def test_our_server_is_given_every_generation_setting_and_is_timed_for_a_report(cli, model, monkeypatch):
    Path("schema.json").write_text(json.dumps({"type": "array", "items": {"type": "integer"}}))
    sampled = ["temperature=1.5", "seed=7", "top_k=50", "top_p=0.9", "min_p=0.05", "repetition_penalty=1.2", "stop=the"]
    biased = ["frequency_penalty=1.5", "presence_penalty=0.5", "logit_bias.70=6", "ignore_eos=true"]
    ways = [sampled, biased, ["json_schema=schema.json"], ["num_beams=2"]]
    words = [model.override, *SHORT, "limits.max_beam_width=2"]
    runs = [cli("run", *words, *(f"generation.{each}" for each in way)).result["run_dir"] for way in ways]
    scenario = ["evaluate.parity=false", "evaluate.input_len=20", "evaluate.requests=4", "evaluate.repeats=1"]
    timed = cli(*words, *scenario).result
    smaller = cli("run", *words, "limits.max_batch_size=2").result["run_dir"]
    with servers.serving(*words, env=os.environ | {"PIPELINE_API_KEY": KEY}) as server:
        for run in (*runs, timed["run_dir"], smaller):
            monkeypatch.setenv("PIPELINE_API_KEY", KEY)
            outcomes, causes, said = verified(cli, run, server.where["url"], code=3 * (run == smaller))
            assert (said["verification"]["differences"], causes) == ([], {"another limit"} if run == smaller else set())
            assert outcomes.keys() == {"prompts", "answers", "limits"}
            record = said["path"] if run == timed["run_dir"] else None
            if record:
                compared = json.loads(cli("report", run, record, "--json").out)["runs"]
    for name in ("requests", "input_tokens", "output_tokens"):
        assert compared[1]["metrics"][name] == timed["metrics"][name]
    assert all(row["metrics"]["ttft_ms"] > 0 and row["metrics"]["output_tokens_per_s"] > 0 for row in compared)
    assert "endpoint llama" in cli("runs").out
    assert not [file for file in Path("outputs").rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]
