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

from pipeline.errors import Refused
from pipeline.verify.drift import AnswerTrace, DriftBounds, is_within_drift, rules_out_other_weights
from pipeline.verify.endpoint import parse_base_url
from tests import servers, tiny
from tests.conftest import command
from tests.problems import only_problem
from tests.verify.others import fixed, running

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
    words = [model.override, *SHORT, "prompts.file=prompts.json"]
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
    with running(owner, model, max_model_len=128) as other:
        outcomes, _, said = verified(cli, run, other.url)
    skipped = {name for name, outcome in outcomes.items() if outcome != "ok"}
    assert skipped == ({"other limits"} if owner == "vllm" else {"other limits", "logprobs"})
    assert {"probes", "answers", "prompts", "defaults", "length", "end tokens", "limits"} <= outcomes.keys()
    assert said["result"]["metrics"] == {"changed_answers": 0, "compared_answers": 4}
    assert not Path("outputs/latest").exists()


@OWNERS
@pytest.mark.parametrize(
    ("fault", "checks", "cause"),
    [
        ({"template": "Be brief. " + tiny.TEMPLATE}, {"prompts"}, "another template"),
        ({"system": "Be brief."}, {"prompts"}, "another template"),
        ({"noise": 0.05}, {"logprobs", "probes", "answers"}, "other weights"),
        ({"max_model_len": 100}, {"limits"}, "another limit"),
        ({"max_tokens": 5}, {"probes", "answers", "length"}, "another limit"),
        ({"forced_penalty": 5.0}, {"probes", "answers"}, None),
        ({"end_token": 0}, {"end tokens"}, "other decoding"),
        ({"default_penalty": 1.5}, {"defaults"}, "other defaults"),
        ({"default_temperature": 0.7}, {"defaults"}, "other defaults"),
        ({"default_max_tokens": 5}, {"length"}, "another limit"),
    ],
    ids=["template", "system", "weights", "sequence", "cap", "penalty", "end", "own_penalty", "sampling", "own_cap"],
)
@pytest.mark.sample("template-vllm|weights-tensorrt")
def test_a_fault_is_found_and_named_alone(cli, run, model, owner, fault, checks, cause):
    settings = {"max_model_len": 128} | fault
    with running(owner, changed(model, settings.pop("noise", 0.0)), **settings) as other:
        outcomes, causes, said = verified(cli, run, other.url + "/v1/", code=3)
    unscored = set() if owner == "vllm" else {"logprobs"}
    assert {name for name, outcome in outcomes.items() if outcome == "differs"} == checks - unscored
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
        assert [is_within_drift(DriftBounds(0.03, 1, 0), [AnswerTrace(places, n)]) for n in (most, most + 1)] == [
            True,
            False,
        ]
    assert [is_within_drift(DriftBounds(0.03, 1, 0), [AnswerTrace(200, 1, (gap,))]) for gap in (0.9, 1.1)] == [
        True,
        False,
    ]


def test_other_weights_are_ruled_out_only_by_enough_places():
    for places in (30, 200, 5000):
        most = int(binom.ppf(0.01, places, 0.15)) - 1
        assert [rules_out_other_weights([AnswerTrace(places, n)]) for n in (most, most + 1)] == [True, False]
    assert not any(rules_out_other_weights(traces) for traces in ([], [AnswerTrace(28, 0)], [AnswerTrace(9, 3)]))


@OWNERS
@pytest.mark.long
def test_a_sampled_run_is_judged_by_its_probes(cli, model, owner):
    cli("run", model.override, *SHORT, "generation.temperature=2")
    with running(owner, model, max_model_len=128, default_temperature=2) as other:
        outcomes = verified(cli, "outputs/latest", other.url)[0]
        assert (outcomes["answers"], outcomes["probes"]) == ("skipped", "ok")
        other.default_temperature = 1
        assert verified(cli, "outputs/latest", other.url, code=3)[1] == {"other defaults"}
        verified(cli, "outputs/latest", other.url, "generation.temperature=1")
    with running(owner, changed(model, 0.05), max_model_len=128, default_temperature=2) as other:
        assert verified(cli, "outputs/latest", other.url, code=3)[1] == {"other weights"}
    with fixed() as url:
        assert verified(cli, "outputs/latest", url, code=3)[0]["probes"] == "differs"


@pytest.mark.long
def test_a_sampled_run_without_probes_is_too_little_evidence(cli, model):
    cli("run", model.override, *SHORT, "generation.temperature=2")
    Path("outputs/latest/probes.json").unlink()
    with running("vllm", model, max_model_len=128, default_temperature=2) as other, fixed() as url:
        for endpoint in (other.url, url):
            _, causes, said = verified(cli, "outputs/latest", endpoint, code=3)
            assert causes == {"too little evidence"}
            assert any("no probes" in note for note in said["result"]["notes"])


@OWNERS
@pytest.mark.long
def test_the_runs_beams_and_system_prompt_are_asked_for_and_must_be_the_servers_own(cli, model, owner):
    cli("run", model.override, *SHORT, "generation.num_beams=3", "prompts.system=Hi")
    with running(owner, model, max_model_len=128) as other:
        outcomes, causes, _ = verified(cli, "outputs/latest", other.url, "generation.num_beams=1", code=3)
        assert (outcomes["prompts"], outcomes["answers"], causes) == ("ok", "ok", {"other defaults"})
        verified(cli, "outputs/latest", other.url, "generation.num_beams=1", "prompts.system=")
        other.system = "Hi"
        verified(cli, "outputs/latest", other.url, "generation.num_beams=1")
        assert verified(cli, "outputs/latest", other.url, code=3)[1] == {"other defaults"}


@pytest.mark.long
def test_a_template_that_prints_another_day_is_compared_around_the_date(cli, model, tmp_path):
    dated = replace(model, path=Path(shutil.copytree(model.path, tmp_path / "dated")))
    template = "Today: {{ strftime_now('%d %B %Y') }}." + tiny.TEMPLATE
    tiny.save_tokenizer(dated.path, chat_template=template)
    cli("run", dated.override, *SHORT, "prompts.date=2020-05-01")
    with running("vllm", dated, max_model_len=128) as other:
        outcomes = verified(cli, "outputs/latest", other.url)[0]
        assert (outcomes["prompts"], outcomes["other prompts"], outcomes["answers"]) == ("ok", "skipped", "ok")
        for other.template in (template.replace("Today", "Tofay"), template.replace("<assistant>", "<assistent>")):
            assert verified(cli, "outputs/latest", other.url, code=3)[1] == {"another template"}


@pytest.mark.long
def test_vllms_limit_on_stop_strings_is_named(cli, model):
    cli("run", model.override, *SHORT, 'generation.stop=["a1","b1","c1","d1","e1"]')
    with running("vllm", model, max_model_len=128) as other:
        outcome = cli("verify", "outputs/latest", other.url, code=3)
    assert "VLLM_MAX_STOP_STRINGS=5" in outcome.out
    assert "too_long" not in outcome.out


@pytest.mark.long
def test_a_run_that_was_not_timed_is_timed_once_a_scenario_is_given(cli, refused, model):
    cli(model.override, *SHORT, "evaluate=none")
    with running("vllm", model, max_model_len=128) as other:
        scenario = ["evaluate.concurrency=2", "evaluate.input_len=9", "evaluate.repeats=1"]
        assert verified(cli, "outputs/latest", other.url, *scenario)[2]["result"]["metrics"]["requests"] == 8
        (problem,) = refused("verify", "outputs/latest", other.url, "evaluate.speed=true")
        assert [list(fix) for fix in problem.fixes] == [["evaluate.concurrency"]]


def test_more_open_requests_than_one_client_holds_are_refused_with_that_limit(refused, run, model):
    with running("vllm", model) as other:
        problems = refused("verify", run, other.url, "evaluate.concurrency=5000", "evaluate.input_len=9")
    only_problem(problems, key="evaluate.concurrency", value=5000, limit=4096, fixes=[{"evaluate.concurrency": 4096}])


@pytest.mark.long
def test_timed_prompts_never_repeat_and_only_what_was_seen_is_reported(cli, run, model):
    scenario = ["evaluate.input_len=9", "evaluate.output_len=4", "evaluate.requests=3", "evaluate.repeats=2"]
    with running("tensorrt_llm", model) as other:
        each = verified(cli, run, other.url, *scenario)[2]["result"]["metrics"]
        other.tokens_per_event = 2
        paired = verified(cli, run, other.url, *scenario)[2]["result"]["metrics"]
        timed = [tuple(body["prompt"]) for body in other.bodies if body.get("stream") and "prompt" in body]
        other.tokens_per_event = 4
        outcomes, _, said = verified(cli, run, other.url, *scenario, code=1)
    assert len(set(timed)) == len(timed) == 2 * (3 + 2 * 3)
    assert [each[name] for name in ("requests", "input_tokens", "output_tokens", "speed_passes")] == [3, 27, 12, 2]
    assert ("itl_ms" in each, "itl_ms" in paired, "tpot_ms" in paired) == (True, False, True)
    assert (outcomes["speed"], "ttft_ms" in said["result"]["metrics"]) == ("skipped", False)


def test_what_cannot_be_asked_is_refused_without_the_key(refused, run, model, monkeypatch):
    def problem(*words, api_key="", **expected):
        monkeypatch.setenv("PIPELINE_API_KEY", api_key)
        found = only_problem(refused("verify", *words), **expected)
        assert KEY not in str(Refused(found))
        return found

    with running("vllm", model, key="another", names=("a", "b")) as other:
        cause = problem(run, other.url, api_key=KEY).cause
        assert all(fact in cause for fact in ("401", "Incorrect API key provided: ***", "PIPELINE_API_KEY"))
        assert "a, b" in problem(run, other.url, api_key="another", fixes=[{"serve.model_name": "a"}]).cause
        assert "redirect" in problem(run, f"{other.url}/moved", api_key="another").cause
        assert "OpenAI" in problem(run, f"{other.url}/page").cause
        for url in (other.url.replace("//", f"//me:{KEY}@"), f"{other.url}/v1?key={KEY}"):
            assert "password" in problem(run, url).cause
        assert "HTTP address" in problem(run, other.url.removeprefix("http://")).cause
        problem(run, other.url, "generation.seed=1", key="generation.seed")
        assert "limits.max_seq_len=128" in str(Refused(problem(run, other.url, "evaluate.input_len=120")))
        assert "plan" in problem(".", other.url).cause
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "Connection refused" in problem(run, f"http://127.0.0.1:{closed.getsockname()[1]}").cause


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
    assert {parse_base_url(root + end) for end in ends} == {f"{root}/v1"}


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
    larger = cli("run", *words, "limits.max_batch_size=16").result["run_dir"]
    with servers.serving(*words, env=os.environ | {"PIPELINE_API_KEY": KEY}) as server:

        def verified_with_key(run, code):
            monkeypatch.setenv("PIPELINE_API_KEY", KEY)
            return verified(cli, run, server.where["url"], code=code)

        for run in runs:  # their settings are not the server's defaults
            outcomes, _, said = verified_with_key(run, 3)
            assert said["verification"]["differences"] == []
            assert [name for name, outcome in outcomes.items() if outcome != "ok"] == ["defaults"]
        assert verified_with_key(larger, 3)[1] == {"another limit"}
        record = verified_with_key(timed["run_dir"], 0)[2]["path"]
    compared = json.loads(cli("report", timed["run_dir"], record, "--json").out)["runs"]
    for name in ("requests", "input_tokens", "output_tokens"):
        assert compared[1]["metrics"][name] == timed["metrics"][name]
    assert all(row["metrics"]["ttft_ms"] > 0 and row["metrics"]["output_tokens_per_s"] > 0 for row in compared)
    assert "endpoint llama" in cli("runs").out
    assert not [file for file in Path("outputs").rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]
