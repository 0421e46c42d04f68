"""Streamed text adds up to the whole text, whatever the tokens and the tokenizer."""

import json
import random

import pytest
from tokenizers import Tokenizer, decoders, models

from pipeline.models import tokenizer
from pipeline.runtime.ending import Ending
from pipeline.serve.openai.requests import Choice, CompletionBody
from pipeline.serve.openai.responses import Reply, Spelling
from pipeline.serve.service import Piece, TextStream
from pipeline.spec.work import GenerateRequest, Generation
from tests import tiny


def _llama_2_style():
    """Byte fallback, where one bad byte spoils its whole run, and a first space that is stripped."""
    words = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁▁", "▁the", "▁dog", "s", "你", "."]
    made = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, [], byte_fallback=True))
    made.add_special_tokens(words[:2])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    made.decoder = decoders.Sequence(steps)
    return {"tokenizer.json": made.to_str().encode(), "tokenizer_config.json": b"{}"}


FILES = {
    "byte_level": lambda: {"tokenizer.json": tiny._bpe().encode(), "tokenizer_config.json": b"{}"},
    "byte_fallback": _llama_2_style,
    "sentencepiece": lambda: {
        "tokenizer.model": tiny.sentencepiece_model(),
        "tokenizer_config.json": json.dumps({"dialect": "chatglm2", "added_tokens": {}}).encode(),
    },
}


@pytest.fixture(params=FILES)
def words(request):
    return tokenizer.from_files(FILES[request.param]())


def test_what_has_been_sent_is_never_taken_back(words):
    rng = random.Random(0)
    phrases = [words.encode(text, framed=False) for text in ("é", "🙂", "你好", " the dog", "  ", "s.")]
    phrases += [[token] for token in (*words.special_ids().values(), *range(258, 265))]
    for _ in range(400):
        tokens = [t for _ in range(12) for t in (rng.choice(phrases) if rng.random() < 0.85 else [rng.randrange(265)])]
        stops = tuple(rng.sample(["🙂é", "好🙂", "s.s", "é你", "  s"], rng.randrange(3)))
        ending = Ending(Generation(max_new_tokens=len(tokens), stop=stops), (), words)
        length = next(n for n in range(1, len(tokens) + 1) if ending.reason(tokens[:n]))
        stream = TextStream(words, stops)
        sent = "".join(stream.add([token]) for token in tokens[: length - 1])
        whole = words.decode(tokens[:length])
        cut = whole[: min((whole.find(stop) for stop in stops if stop in whole), default=len(whole))]
        assert (cut[: stream.given], len(sent)) == (sent, stream.given), tokens


def test_text_is_held_back_only_while_it_could_begin_a_stop_string():
    words = tokenizer.from_files(FILES["byte_level"]())
    stream = TextStream(words, ["END"])
    assert [stream.add(words.encode(text, framed=False)) for text in ("a E", "N", "d", "!")] == ["a ", "", "ENd", "!"]
    assert [stream.add([token]) for token in words.encode("🙂", framed=False)] == ["", "", "", "🙂"]


def test_a_step_decodes_a_few_tokens_however_long_the_text(words, monkeypatch):
    lengths, decode = [], words.decode
    monkeypatch.setattr(words, "decode", lambda tokens: lengths.append(len(tokens)) or decode(tokens))
    tokens = words.encode("你好 s. ", framed=False) * 300
    assert TextStream(words).add(tokens).strip() == decode(tokens).strip()
    assert max(lengths) < 20


def test_an_echoed_prompt_joins_its_answer_as_the_tokens_do():
    words, text = tokenizer.from_files(FILES["sentencepiece"]()), "The dog sleeps, and the fox jumps."
    ids = tuple(words.encode(text))
    for cut in range(3, len(ids)):
        asked = Choice(GenerateRequest(ids[:cut], Generation()), words.decode(ids[:cut]))
        reply = Reply(CompletionBody(prompt="", echo=True), [asked], "model", Spelling(words))
        assert reply.choice(Piece(0, ids[cut:], words.decode(ids[cut:]), (), "length"))["text"] == text
