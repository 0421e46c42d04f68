"""Each kind of request, through one loaded engine, against transformers."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import psutil
import pytest
from scipy.special import log_softmax

import pipeline
from pipeline.spec.work import GenerateRequest, Generation, PartialOutput, ScoreRequest
from pipeline.system.listeners import _duplicate_socket
from tests.backends.vllm.test_run import has_ended

MAX_SEQ_LEN = 320
PROMPT = (1, 40, 90, 17, 200, 33)
LONG_TEXT = tuple(3 + index * index % 300 for index in range(MAX_SEQ_LEN))


@pytest.fixture(scope="module")
def engine(any_vllm, llama, tmp_path_factory):
    outputs = tmp_path_factory.mktemp("outputs")
    settings = [llama.override, "backend=vllm", f"backend.command={any_vllm}", "hardware=cpu", "dtype=fp32"]
    limits = [f"limits.max_seq_len={MAX_SEQ_LEN}", "limits.max_beam_width=3", "limits.max_batch_size=4"]
    before = set(psutil.Process().children(recursive=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "user-cache"))
        with pipeline.load([*settings, *limits, f"output_dir={outputs}"]) as loaded:
            loaded.processes = set(psutil.Process().children(recursive=True)) - before
            yield loaded
    assert all(has_ended(process.pid) for process in loaded.processes)


def answer(engine, request):
    return dict(engine._ranks.answers([request]))[0]


def tokens(engine, **settings):
    return engine.generate([PROMPT], max_new_tokens=10, **settings)[0].token_ids


def test_more_requests_than_the_batch_holds(engine, llama):
    prompts = [LONG_TEXT[:length] for length in range(1, 10)]
    rows = engine.generate(prompts, max_new_tokens=6)
    assert [row.token_ids for row in rows] == [llama.generate(prompt, 6) for prompt in prompts]


def test_penalties_and_biases(engine, llama):
    assert tokens(engine, repetition_penalty=0.4) == llama.generate(PROMPT, 10, repetition_penalty=0.4)
    assert tokens(engine, logit_bias={"77": 100}) == (77,) * 10


def test_beams(engine, llama):
    prompts = [LONG_TEXT[:length] for length in range(3, 7)]
    expected = [llama.generate(prompt, 8, num_beams=3, eos_token_id=None) for prompt in prompts]
    assert expected != [llama.generate(prompt, 8) for prompt in prompts]
    rows = engine.generate(prompts, max_new_tokens=8, num_beams=3, ignore_eos=True)
    assert [row.token_ids for row in rows] == expected


def test_a_beam_that_comes_whole_has_no_time_between_tokens(engine):
    assert len(answer(engine, GenerateRequest(PROMPT, Generation(4, num_beams=2))).step_times) == 1


def test_sampling_follows_the_seed(engine, llama):
    assert tokens(engine, temperature=1.5, seed=1) == tokens(engine, temperature=1.5, seed=1)
    assert tokens(engine, temperature=1.5, seed=1) != tokens(engine, temperature=1.5, seed=2)
    assert tokens(engine, temperature=1.5, top_k=1) == llama.generate(PROMPT, 10)


def test_an_end_token_ends_the_answer_unless_it_is_ignored(engine):
    (end_id,) = engine.plan.engine.end_token_ids
    assert tokens(engine, logit_bias={str(end_id): 100}) == (end_id,)
    assert tokens(engine, logit_bias={str(end_id): 100}, ignore_eos=True) == (end_id,) * 10


@pytest.mark.parametrize("num_others", [0, 5])  # vLLM takes four
def test_a_stop_string_is_cut_from_the_text(engine, num_others):
    (whole,) = engine.generate([PROMPT], max_new_tokens=10)
    stop = next(character for character in whole.text[2:] if character.isascii() and character.isalnum())
    others = [f"never {number}" for number in range(num_others)]
    (row,) = engine.generate([PROMPT], max_new_tokens=10, stop=[*others, stop])
    assert (row.text, row.finish_reason) == (whole.text.partition(stop)[0], "stop")


def test_an_answer_follows_its_schema(engine):
    properties = {"team": {"enum": ["sea", "dog"]}, "late": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    (row,) = engine.generate("Hello", json_schema=schema, max_new_tokens=60)
    jsonschema.validate(json.loads(row.text), schema)
    assert row.finish_reason == "stop"


@pytest.mark.parametrize("length", [2, MAX_SEQ_LEN])
def test_scores(engine, llama, length):
    text = LONG_TEXT[:length]
    expected = log_softmax(llama.logits(text), axis=-1)[range(length - 1), text[1:]]
    (scored,) = engine.score([text])
    assert scored.logprobs == pytest.approx(expected, abs=1e-3)
    assert not scored.greedy
    with pytest.raises(pipeline.Refused):
        engine.score([text], logits=True)


def test_scores_through_the_cache_restart_after_a_token_that_vllm_would_not_pick(engine, llama):
    greedy = PROMPT + llama.generate(PROMPT, 4)
    text = (*greedy, 9, *llama.generate((*greedy, 9), 3))
    start = len(PROMPT)
    expected = log_softmax(llama.logits(text), axis=-1)[start - 1 : -1]

    scored = answer(engine, ScoreRequest(text, start, top_logprobs=3, decode_from=start))
    assert scored.logprobs == pytest.approx(expected[range(len(expected)), text[start:]], abs=1e-3)
    tops = [[token for token, _ in likelihood.top] for likelihood in scored.likelihoods]
    assert tops == (-expected).argsort()[:, :3].tolist()
    assert answer(engine, ScoreRequest(greedy, start)).greedy


@pytest.mark.parametrize("score_prompt", [False, True])
def test_an_answers_logprobs(engine, llama, score_prompt):
    output = answer(engine, GenerateRequest(PROMPT, Generation(5), logprobs=2, score_prompt=score_prompt))
    text = PROMPT + output.token_ids
    expected = log_softmax(llama.logits(text), axis=-1)[range(len(text) - 1), text[1:]]
    first = 0 if score_prompt else len(PROMPT) - 1
    assert [likelihood.logprob for likelihood in output.likelihoods] == pytest.approx(expected[first:], abs=1e-3)


def test_a_prefix_is_reused_only_by_its_owner_and_when_asked(engine):
    def cached_tokens(**fields):
        return answer(engine, GenerateRequest(LONG_TEXT[:300], Generation(2), **fields)).cached_tokens

    assert cached_tokens(cache_owner="first") == 0
    assert cached_tokens(cache_owner="first") >= 256
    assert cached_tokens(cache_owner="second") == 0
    assert cached_tokens(cache_owner="first", reuse_prefix=False) == 0


def test_a_request_that_vllm_rejects_fails_alone(engine, llama):
    with ThreadPoolExecutor() as pool:
        sound = pool.submit(tokens, engine)
        with pytest.raises(pipeline.Failed, match="logprobs"):
            answer(engine, GenerateRequest(PROMPT, Generation(2), logprobs=50))
        assert sound.result() == llama.generate(PROMPT, 10)


def test_a_cancelled_request_frees_its_place(engine, llama):
    updates = []
    request = GenerateRequest(PROMPT, Generation(300, ignore_eos=True), stream=True)
    for _ in range(engine.plan.concurrency):
        engine._ranks.cancel(engine._ranks.submit(request, updates.append))
    assert tokens(engine) == llama.generate(PROMPT, 10)
    assert all(isinstance(update, PartialOutput) for update in updates)


def test_nothing_listens_beyond_loopback(engine):

    listeners = [
        (process.pid, connection)
        for process in engine.processes
        if not has_ended(process.pid)
        for connection in process.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
    ]
    assert listeners
    for pid, connection in listeners:
        if not connection.laddr.ip.endswith(("127.0.0.1", "::1")):
            with _duplicate_socket(pid, connection.fd) as listener:
                assert listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16).startswith(b"lo")
