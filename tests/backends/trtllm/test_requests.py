"""What one request can do to the others on TensorRT-LLM: fail, keep them waiting, or show them its prompt."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import pipeline
from pipeline.errors import cite
from tests.servers import serving
from tests.trtllm import assert_tokens_equal, short_run

both = pytest.mark.parametrize("backend", ["trtllm", "trtllm_torch"])


def rank_log():
    return next(Path("outputs").rglob("rank0.log")).read_text()


@both
@pytest.mark.slow
def test_a_request_that_upstream_fails_gets_a_500_and_the_server_goes_on(toolchain, llama, monkeypatch, backend):
    monkeypatch.setenv("STANDIN_TRTLLM_ROOM", "40")  # the KV cache came out smaller than was planned
    short, too_long = [5, 9, 33], list(range(3, 60))

    def complete(prompt, max_tokens, **more):
        fields = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return server.post("/v1/completions", prompt=prompt, **fields, **more)

    with serving(*short_run(llama, backend)) as server, ThreadPoolExecutor(3) as clients:
        sound, rejected, cut_off = clients.map(complete, [short, too_long, short], [30, 4, 50])
        streamed = complete(short, 50, stream=True)
        afterwards = complete(short, 30)
    assert [reply.status_code for reply in (sound, rejected, cut_off, afterwards)] == [200, 500, 500, 200]
    for reply in (sound, afterwards):
        assert tuple(reply.json()["choices"][0]["token_ids"]) == llama.generate(short, 30, eos_token_id=None)
    assert rejected.json()["error"]["message"].endswith("Prompt length (57) exceeds maximum input length")
    assert "37 of 50 tokens" in cut_off.json()["error"]["message"]
    events = [json.loads(line[6:]) for line in streamed.content.splitlines() if line.startswith(b"data: {")]
    assert "37 of 50 tokens" in events[-1]["error"]["message"]


@both
@pytest.mark.long
def test_a_loaded_engine_outlives_a_text_that_it_cannot_score(toolchain, llama, monkeypatch, backend):
    monkeypatch.setenv("STANDIN_TRTLLM_ROOM", "40")
    with pipeline.load(short_run(llama, backend)) as engine:
        with pytest.raises(pipeline.Failed, match="exceeds maximum input length"):
            engine.score([list(range(3, 60))])
        assert engine.generate([[5, 9, 33]], max_new_tokens=4)[0].token_ids == llama.generate([5, 9, 33], 4)


@pytest.mark.long
def test_the_longest_prompt_joins_a_batch_that_is_decoding(cli, toolchain, llama):
    words = [llama.override, "backend=trtllm", "dtype=fp32", "limits.max_seq_len=64", "limits.max_batch_size=8"]
    Path("prompts.json").write_text(json.dumps(["W"] * 7 + ["W" * 59]))
    outcome = cli(
        "run", *words, "prompts.file=prompts.json", "generation.max_new_tokens=4", "generation.ignore_eos=true"
    )
    assert [len(row["prompt_token_ids"]) for row in outcome.rows] == [2] * 7 + [60]
    assert "waits for the batch to drain" not in rank_log()


@both
def test_the_token_budget_may_be_raised_but_not_lowered(llama, backend):
    def budget(plan):
        return int(*re.findall(r"max_num_tokens:? (\d+)", " ".join(plan.commands.values())))

    words = [llama.override, f"backend={backend}", "hardware=l4", "limits.max_seq_len=512", "generation.num_beams=2"]
    usual, raised = pipeline.plan(words), pipeline.plan([*words, "backend.options.max_num_tokens=4000"])
    assert (budget(usual), budget(raised)) == (512 + 8 * 2, 4000)
    assert raised.ranks[0].memory.workspace > usual.ranks[0].memory.workspace
    for value in ("512", "many"):
        with pytest.raises(pipeline.Refused) as refusal:
            pipeline.plan([*words, f"backend.options.max_num_tokens={value}"])
        ((fix,),) = (problem.fixes for problem in refusal.value.details)
        assert budget(pipeline.plan([*words, *map(cite, fix, fix.values())])) == 528


def test_a_budget_that_the_builder_lowers_to_a_full_batch_is_no_fault(cli, toolchain, llama):
    words = [llama.override, "backend=trtllm", "limits.max_seq_len=96", "backend.options.max_num_tokens=8192"]
    engine = Path(cli("build", *words).result["stages"]["build"]["path"])
    assert json.loads((engine / "config.json").read_text())["build_config"]["max_num_tokens"] == 8 * 96


@pytest.mark.slow
def test_block_reuse_that_is_turned_on_keeps_to_one_client(toolchain, llama):
    words = [*short_run(llama, "trtllm_torch"), "backend.options.kv_cache_config.enable_block_reuse=true"]
    with serving(*words) as server:
        for owner in ({"user": "a"}, {"user": "b"}, {}, {"user": "a"}, {}):
            server.post("/v1/completions", prompt=list(range(3, 50)), max_tokens=1, **owner).raise_for_status()
        reused = re.findall(r"stand-in: reused (\d+)", rank_log())
    assert reused[-5:] == ["0", "0", "0", "32", "32"]


def test_beams_through_triton_are_refused_with_a_length_penalty_that_it_would_ignore(llama):
    words = [llama.override, "backend=trtllm", "hardware=l4", "serve=triton", "generation.num_beams=2"]
    with pytest.raises(pipeline.Refused) as refusal:
        pipeline.plan(words)
    (problem,) = refusal.value.details
    assert problem.key == "generation.length_penalty"
    for fix in problem.fixes:
        assert pipeline.plan([*words, *map(cite, fix, fix.values())]).generation.num_beams == 2


@both
@pytest.mark.slow
def test_a_requests_own_stop_token_ends_its_answer(toolchain, llama, backend):
    prompt = [5, 9, 33]
    free = llama.generate(prompt, 8)
    with serving(*short_run(llama, backend)) as server:
        fields = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "return_token_ids": True}
        (choice,) = server.post("/v1/completions", **fields, stop_token_ids=[free[3]]).json()["choices"]
        assert server.post("/v1/completions", **fields, min_tokens=4).status_code == 400
    assert (tuple(choice["token_ids"]), choice["finish_reason"]) == (free[: free.index(free[3]) + 1], "stop")


@pytest.mark.long
def test_an_engine_with_the_first_builders_budget_runs_and_exports(cli, toolchain, llama, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("pipeline.backends.trtllm.EngineFlowBuilder.version", 1)
        earlier.setattr("pipeline.backends.trtllm.builder.token_budget", lambda engine: engine.limits.max_seq_len)
        built = cli("build", *short_run(llama)).result["stages"]["build"]
    assert pipeline.plan(short_run(llama)).stages["build"].key != built["key"]
    assert json.loads(cli("export", "outputs/latest", "--json").out)["export"]["engine_key"] == built["key"]
    assert_tokens_equal(cli("run", f"engine={built['path']}", *short_run(llama)[1:]).rows, llama)
