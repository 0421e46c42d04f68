"""Penalties and biases against their definitions, and schemas against jsonschema."""

import json
import threading
from collections import Counter
from functools import cache
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher

from pipeline.models import tokenizer
from pipeline.requests.schemas import why_unenforceable
from pipeline.runtime.constraints import GrammarMatcher, llguidance_tokenizer, request_grammar, schema_grammar
from pipeline.runtime.groups import create_sequence_group
from pipeline.spec.work import GenerateRequest, Generation
from tests import tiny
from tests.runtime.toy import Engine, Model

# It has finitely many answers, so even a random model must end.
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 2, "maxLength": 5},
        "kind": {"enum": ["the dog", "问 </s>", '"}', None]},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "minItems": 1, "maxItems": 3},
    },
    "required": ["name", "kind", "sizes"],
    "additionalProperties": False,
    "$defs": {"size": {"type": "integer", "minimum": -5, "maximum": 40}},
}


@cache
def words(kind):
    if kind == "bytes":
        return tokenizer.from_files({"tokenizer.json": tiny._bpe().encode(), tokenizer.CONFIG: b"{}"})
    config = json.dumps({"dialect": "chatglm3", "added_tokens": {}}).encode()
    return tokenizer.from_files({"tokenizer.model": tiny.sentencepiece_model(), tokenizer.CONFIG: config})


def answer(request, words, favoured=(), ends=(tiny.EOS, tiny.END_OF_TURN), vocab=tiny.VOCAB + 5):
    """From random logits, among which `favoured` are far ahead."""
    engine = SimpleNamespace(end_token_ids=ends, model=SimpleNamespace(vocab_size=vocab))
    group, rng = create_sequence_group(request, engine, words), np.random.default_rng(request.generation.seed)
    bonus = 50 * np.isin(np.arange(vocab), favoured)
    while group.advance(group.draw((rng.normal(size=vocab) + bonus).astype(np.float32)), None, 0.0):
        pass
    return group.answer()


@pytest.mark.parametrize(
    "settings",
    [
        {"frequency_penalty": 0.7},
        {"presence_penalty": 2.0},
        {"frequency_penalty": -0.4, "presence_penalty": 1.1},
        {"logit_bias": {"3": 2.5}},
        {"logit_bias": {"3": -100, "5": -1}},
        {"logit_bias": {"1": -3}, "frequency_penalty": 2.0, "max_new_tokens": 3},
    ],
    ids=str,
)
def test_penalties_and_biases_are_openais(settings):
    model, how = Model(vocab=9), Generation(**{"max_new_tokens": 20, "ignore_eos": True} | settings)
    changed = False
    for prompt in [(token, token, 8 - token) for token in range(9)]:
        expected = []
        while len(expected) < how.max_new_tokens:
            counts, scores = Counter(expected), model.logits([*prompt, *expected]).copy()
            for token in range(model.vocab):
                scores[token] += (how.logit_bias or {}).get(str(token), 0)
                scores[token] -= counts[token] * how.frequency_penalty + (counts[token] > 0) * how.presence_penalty
            expected.append(int(scores.argmax()))
        assert list(Engine(model).answer(GenerateRequest(prompt, how)).token_ids) == expected
        plain = Engine(model).answer(GenerateRequest(prompt, Generation(how.max_new_tokens, ignore_eos=True)))
        changed |= list(plain.token_ids) != expected
    assert changed


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("favourite", ["nothing", "\n", " ", "\\", "ends", "beyond"])
def test_every_answer_ends_and_validates(kind, favourite):
    named = {"nothing": [], "ends": [tiny.EOS, tiny.END_OF_TURN, tiny.BOS], "beyond": [tiny.VOCAB + 2]}
    favoured = named.get(favourite, words(kind).encode(favourite, add_special_tokens=False)[-1:])
    ends = (tiny.EOS, tiny.END_OF_TURN) if kind == "bytes" else (tiny.EOS,)
    texts = set()
    for seed in range(12):
        how = Generation(150, temperature=seed % 2, seed=seed, json_schema=json.dumps(SCHEMA))
        got = answer(GenerateRequest((5,), how), words(kind), favoured, ends)
        assert got.finish_reason == "stop"
        jsonschema.validate(json.loads(got.text), SCHEMA)
        texts.add(got.text)
    assert len(texts) > 6


@pytest.mark.parametrize("bound", [2**63 - 1, 2**53 + 3, 10**18 - 1])
def test_a_bound_that_no_double_holds_is_not_passed(bound):
    def allows(number):
        grammar = schema_grammar({"type": "integer", "minimum": 0, "maximum": bound})
        constraint = GrammarMatcher(grammar, llguidance_tokenizer(words("bytes"), tiny.VOCAB), [tiny.EOS])
        for token in (*words("bytes").encode(str(number), add_special_tokens=False), tiny.EOS):
            constraint.accept_token(token)
        return not constraint.failed

    assert (allows(bound - 10_000), allows(bound + 1)) == (True, False)


def test_constrained_and_free_requests_share_a_batch():
    model, words_ = Model(tiny.VOCAB, (tiny.EOS,)), words("bytes")
    engine = Engine(model, batch=6, tokenizer=words_)
    schemas = [None, {"enum": ["a dog", 12]}, None, {"type": "string", "maxLength": 4}, {"type": "boolean"}, None]
    for request_id, schema in enumerate(schemas):
        how = Generation(28 if schema else 9, json_schema=schema and json.dumps(schema))
        engine.scheduler.submit(request_id, GenerateRequest((request_id + 5,), how))
    answers = dict(engine.drain())
    for request_id, schema in enumerate(schemas):
        if schema:
            jsonschema.validate(json.loads(answers[request_id].text), schema)
        else:
            assert answers[request_id].token_ids == model.generate([request_id + 5], Generation(9))


def test_the_batch_goes_on_while_a_grammar_is_compiled(monkeypatch):
    def slowly(request):
        return (request.generation.json_schema and compiled.wait(60) and request_grammar(request)) or None

    compiled, engine = threading.Event(), Engine(Model(tiny.VOCAB, (tiny.EOS,)), batch=3, tokenizer=words("bytes"))
    monkeypatch.setattr("pipeline.runtime.groups.request_grammar", slowly)
    engine.scheduler.submit(0, GenerateRequest((5,), Generation(20, ignore_eos=True), stream=True))
    for request_id in (1, 2):
        engine.scheduler.submit(request_id, GenerateRequest((6,), Generation(20, json_schema='{"type": "boolean"}')))
    assert [{request_id for request_id, _ in engine.scheduler.step()} for _ in range(8)] == [{0}] * 8
    engine.scheduler.cancel(1)
    compiled.set()
    answers = dict(engine.drain())
    assert (sorted(answers), answers[2].text in ("true", "false")) == ([0, 2], True)


def test_the_most_optional_properties_that_are_allowed_can_be_enforced():
    schema = json.dumps({"type": "object", "properties": {str(n): {"type": "null"} for n in range(400)}})
    assert why_unenforceable(schema) is None
    assert len(answer(GenerateRequest((5,), Generation(3, json_schema=schema)), words("bytes")).text) > 1


def test_a_grammar_that_cannot_go_on_is_no_clean_stop(capsys):
    dead_end = LLMatcher.grammar_from_lark('start: "a" never\nnever: "b" <[9999]>')
    got = answer(GenerateRequest((5,), Generation(20), grammar=dead_end), words("bytes"))
    assert got.finish_reason == "length"
    assert len(got.token_ids) < 20
    assert "cut short" in capsys.readouterr().err
