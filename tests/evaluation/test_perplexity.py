"""Perplexity, against transformers' own loss."""

import math
import tracemalloc
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import pipeline
from pipeline.evaluation.checks.perplexity import text as perplexity
from pipeline.models import tokenizer
from pipeline.runtime.contiguous.adapter import SlotAdapter
from pipeline.runtime.contiguous.cache import ContiguousKvCache
from pipeline.runtime.scheduler import Scheduler
from pipeline.runtime.world import World
from pipeline.spec.model import Layout
from pipeline.spec.work import ScoreRequest
from tests import tiny
from tests.problems import only_problem
from tests.runtime.toy import engine_spec

TEXT = "\n".join(tiny.CORPUS[:12]) + "\n"
QUICK = ("generation.max_new_tokens=1", "evaluate.speed=false", "evaluate.text=text.txt")


def sliding_loss(model, ids, window, stride):
    """The total loss and its number of tokens, with the tokens that an earlier window scored masked out."""
    total = tokens = done = 0
    for begin in range(0, len(ids), stride):
        inputs = torch.tensor([ids[begin : begin + window]])
        labels = inputs.clone()
        labels[:, : max(0, done - begin)] = -100
        if scored := int((labels[:, 1:] != -100).sum()):
            with torch.no_grad():
                total += model(inputs, labels=labels).loss.item() * scored
        tokens, done = tokens + scored, begin + inputs.shape[1]
    return total, tokens


@pytest.mark.parametrize(
    ("settings", "window", "stride"),
    [
        (["evaluate.parity=false"], 1024, 1023),
        (["evaluate.parity=false", "evaluate.window=100", "evaluate.stride=100"], 100, 100),
        (["parallel=tp2", "evaluate.window=300", "evaluate.stride=37"], 300, 37),
    ],
)
def test_every_form_equals_transformers(cli, llama, settings, window, stride):
    Path("text.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))  # as Notepad may save it
    outcome = cli(llama.override, *QUICK, *settings)
    ids = transformers.AutoTokenizer.from_pretrained(llama.path)(TEXT).input_ids
    assert len(ids) > 310
    loss, tokens = sliding_loss(llama.model, ids, window, stride)
    expected = {
        "perplexity": math.exp(loss / tokens),
        "word_perplexity": math.exp(loss / len(TEXT.split())),
        "byte_perplexity": math.exp(loss / len(TEXT.encode())),
        "bits_per_byte": loss / len(TEXT.encode()) / math.log(2),
    }
    if "evaluate.parity=false" not in settings:
        expected |= {f"reference_{name}": value for name, value in expected.items()}
        assert f"transformers {outcome.result['metrics']['reference_perplexity']:.6g}" in outcome.out
    measured = {name: value for name, value in outcome.result["metrics"].items() if name.endswith(("xity", "_byte"))}
    assert measured == pytest.approx(expected, rel=1e-4)
    assert outcome.result["metrics"]["perplexity_tokens"] == tokens
    assert f"window {window:,}, stride {stride:,}" in outcome.out


def test_overlapping_windows_score_every_token_but_the_first_once():
    for length in range(2, 30):
        for window in range(2, 9):
            for stride in range(1, window):
                spans = list(perplexity.sliding_windows(length, window, stride))
                assert [*chain(*(range(first, end) for _, first, end in spans))] == [*range(1, length)]
                assert all(begin < first < end <= begin + window for begin, first, end in spans)


@pytest.mark.parametrize("name", ["llama", "baichuan2_7b", "chatglm2"])
def test_a_text_encoded_in_pieces_has_the_ids_of_the_whole(family, name, monkeypatch):
    monkeypatch.setattr(perplexity, "_PIECE_CHARS", 257)
    encoder = tokenizer.from_files(pipeline.plan([family(name).override]).tokenizer_files)
    text = TEXT * 9 + " " * 700 + "你好" * 400 + "1234567" * 90 + TEXT.replace(" ", "")
    pieces = list(perplexity.encode_in_pieces(text, encoder))
    assert len(pieces) > 20
    assert [*chain(*pieces)] == encoder.encode(text)


def test_scoring_never_holds_a_whole_windows_logits(llama):
    vocabulary, length = 20_000, 1024
    chunk = np.zeros((1, 256, vocabulary), np.float32)
    engine = engine_spec(pipeline.plan([llama.override]).engine.limits, vocabulary)
    executor = SimpleNamespace(chunk=256, forward=lambda step: chunk[:, : step.num_logits], device_memory=None)
    peaks = []
    for tokens in (257, length):
        cache = ContiguousKvCache(engine.limits, executor.chunk, None)
        scheduler = Scheduler(SlotAdapter(World(Layout()), executor, engine), cache, engine, None)
        scheduler.submit(0, ScoreRequest((1,) * tokens))
        tracemalloc.start()
        while not (answers := scheduler.step()):
            pass
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert answers[0][1].logprobs == pytest.approx([-math.log(vocabulary)] * (tokens - 1))
    assert peaks[1] < 1.1 * peaks[0]


def test_a_stated_window_lengthens_the_auto_limits(own_llama):
    Path("text.txt").write_text(TEXT)
    tiny.edit_json(own_llama.path / "config.json", max_position_embeddings=16384)
    assert pipeline.plan([own_llama.override, *QUICK]).evaluation.perplexity.window == 2048
    assert pipeline.plan([own_llama.override, *QUICK, "evaluate.window=3000"]).engine.limits.max_seq_len == 4096
    assert pipeline.plan([own_llama.override, *QUICK, "limits.max_input_len=99"]).evaluation.perplexity.window == 100


@pytest.mark.parametrize(
    ("content", "settings", "cause"),
    [
        (None, [], "No such file"),
        (b" \r\n", [], "holds no text"),
        (b"caf\xe9", [], "Save it as UTF-8"),
        (b"%PDF-1.7\n%\xe2\xe3\xcf\xd3\n", [], "Save it as UTF-8"),
        (b"text", ["model.weights=random"], "means nothing with random weights"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_any_work(refusal, llama, content, settings, cause):
    if content:
        Path("text.txt").write_bytes(content)
    assert cause in refusal(llama.override, *QUICK, *settings)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["evaluate.window=2000"], {"value": 2000, "limit": 1024, "fixes": []}),
        (
            ["evaluate.window=200", "limits.max_seq_len=128"],
            {"value": 200, "limit": 128, "fixes": [{"limits.max_input_len": 199, "limits.max_seq_len": 200}]},
        ),
        (
            ["evaluate.window=8", "evaluate.stride=9"],
            {"key": "evaluate.stride", "limit": 8, "fixes": [{"evaluate.stride": 4}]},
        ),
    ],
)
def test_a_window_or_stride_that_is_too_long_is_refused(refused, llama, settings, expected):
    Path("text.txt").write_text("text")
    only_problem(refused(llama.override, *QUICK, *settings), **expected)
