"""An answer's text is what it adds to its prompt's, and streamed text adds up to that, whatever the tokenizer."""

import json
import random
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models

from pipeline.models import tokenizer
from pipeline.models.tokenizer.decoding import Detokenizer, TextStream
from pipeline.runtime.stop_checker import StopChecker
from pipeline.serve.async_engine import SequenceOutput
from pipeline.serve.openai.completions import CompletionBody, CompletionFormatter
from pipeline.serve.openai.formatting import ServedModel
from pipeline.serve.openai.token_text import TokenRenderer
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


@pytest.mark.parametrize("skip", [True, False])
def test_what_has_been_sent_is_never_taken_back(words, skip):
    rng = random.Random(0)
    phrases = [words.encode(text, add_special_tokens=False) for text in ("é", "🙂", "你好", " the dog", "  ", "s.")]
    phrases += [[token] for token in (*words.special_ids().values(), *range(258, 265))]
    for _ in range(250):
        tokens = [t for _ in range(12) for t in (rng.choice(phrases) if rng.random() < 0.85 else [rng.randrange(265)])]
        prompt, tokens = tuple(tokens[: (cut := rng.randrange(8))]), tokens[cut:]
        stops = tuple(rng.sample(["🙂é", "好🙂", "s.s", "é你", "  s"], rng.randrange(3)))
        generation = Generation(max_new_tokens=len(tokens), stop=stops, skip_special_tokens=skip)
        ending = StopChecker(request := GenerateRequest(prompt, generation, continues_text=True), (), words)
        length = next(n for n in range(1, len(tokens) + 1) if ending.finish_reason(tokens[:n]))
        stream = TextStream(decoder := Detokenizer.of(request, words), stops)
        sent = "".join(stream.add([token]) for token in tokens[: length - 1])
        assert (ending.text(tokens[:length])[: stream.num_chars_sent], len(sent)) == (sent, stream.num_chars_sent), (
            prompt,
            tokens,
        )
        assert not any(stop in decoder.added_text(tokens[: length - 1]) for stop in stops), (prompt, tokens)


def test_the_bytes_of_tokens_join_into_their_text(words):
    renderer, tokens = TokenRenderer(words), words.encode("🦜é the dog 你好 \ufffd\x7f\xad", add_special_tokens=False)
    joined = b"".join(renderer.utf8_bytes(token, starts_text=not place) for place, token in enumerate(tokens))
    assert joined == words.decode(tokens).encode()
    assert "🦜é".encode() in joined


def test_text_is_held_back_only_while_it_could_begin_a_stop_string():
    words = tokenizer.from_files(FILES["byte_level"]())
    stream = TextStream(Detokenizer(words), ["END"])
    assert [stream.add(words.encode(text, add_special_tokens=False)) for text in ("a E", "N", "d", "!")] == [
        "a ",
        "",
        "ENd",
        "!",
    ]
    assert [stream.add([token]) for token in words.encode("🙂", add_special_tokens=False)] == ["", "", "", "🙂"]


def test_a_step_decodes_a_few_tokens_however_long_the_text(words, monkeypatch):
    lengths, decode = [], words.decode
    monkeypatch.setattr(words, "decode", lambda tokens, **how: lengths.append(len(tokens)) or decode(tokens, **how))
    tokens = words.encode("你好 s. ", add_special_tokens=False) * 300
    assert TextStream(Detokenizer(words)).add(tokens).strip() == decode(tokens).strip()
    assert max(lengths) < 20


def _whole_words(decoder, text):
    """A tokenizer of just these tokens, and their ids."""
    vocabulary = {word: n for n, word in enumerate(dict.fromkeys(text.split()))}
    made = Tokenizer(models.WordLevel(vocabulary, text.split()[0]))
    made.decoder = decoder
    return made, [vocabulary[word] for word in text.split()]


def _encoded(name):
    made = Tokenizer.from_buffer(FILES[name]()["tokenizer.json"])
    if name == "byte_level":
        return made, made.encode("the dog 🦜🦜🦜🦜 sleeps</s>  on 你好.").ids
    parrots = [f"<0x{byte:02X}>" for byte in "🦜é🦜🦜🦜".encode()]
    return made, list(map(made.token_to_id, ["<s>", "▁the", "▁dog", *parrots, "▁", "</s>", "▁▁", "▁dog", "s"]))


DECODERS = {
    "byte_level": lambda: _encoded("byte_level"),
    "byte_fallback": lambda: _encoded("byte_fallback"),
    "metaspace": lambda: _whole_words(decoders.Metaspace(), "▁the ▁dog s ▁ ▁ ▁ ▁ ▁ ▁ ▁sleep ."),
    "wordpiece": lambda: _whole_words(decoders.WordPiece(), "the dog ##s sleep ##ing ."),
    "suffix": lambda: _whole_words(decoders.BPEDecoder(), "the</w> do gs</w> sleep</w>"),
    "none": lambda: _whole_words(None, "w1 w2 w3 w4"),
}


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("kind", DECODERS)
def test_wherever_a_prompt_ends_its_answer_adds_the_rest_of_the_text(kind, skip):
    reference, ids = DECODERS[kind]()
    words = tokenizer.from_files({"tokenizer.json": reference.to_str().encode(), "tokenizer_config.json": b"{}"})
    whole = reference.decode(ids, skip)
    model = ServedModel("model", SimpleNamespace(preprocessor=SimpleNamespace(tokenizer=words)), TokenRenderer(words))
    for cut in range(1, len(ids)):
        before = next(text for n in range(cut, -1, -1) if "\ufffd" not in (text := reference.decode(ids[:n], skip)))
        request = GenerateRequest(tuple(ids[:cut]), Generation(skip_special_tokens=skip), continues_text=True)
        text = StopChecker(request, (), words).text(ids[cut:])
        assert before + text == whole

        stream = TextStream(Detokenizer.of(request, words))
        pieces = [SequenceOutput(0, request, (token,), stream.add([token]), ()) for token in ids[cut:-1]]
        pieces.append(SequenceOutput(0, request, (ids[-1],), text[stream.num_chars_sent :], (), "length"))
        for sent in (pieces, [SequenceOutput(0, request, tuple(ids[cut:]), text, (), "length")]):
            formatter = CompletionFormatter(CompletionBody(prompt=ids[:cut], echo=True), model, cut)
            assert "".join(formatter.format_choice(piece)["text"] for piece in sent) == whole


def test_an_answer_keeps_its_first_space_after_text_but_not_in_a_chat():
    words = tokenizer.from_files(FILES["sentencepiece"]())
    prompt, answer = tuple(words.encode("The")), words.encode("dog sleeps", add_special_tokens=False)
    for continues, text in ((True, " dog sleeps"), (False, "dog sleeps")):
        assert (
            StopChecker(GenerateRequest(prompt, Generation(), continues_text=continues), (), words).text(answer) == text
        )
    stopping = GenerateRequest(prompt, Generation(stop=(" dog",)), continues_text=True)
    assert StopChecker(stopping, (), words).finish_reason(words.encode("dog", add_special_tokens=False)) == "stop"
