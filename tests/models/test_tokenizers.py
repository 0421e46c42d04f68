"""Our ids are AutoTokenizer's, or for Baichuan and ChatGLM those of their published formats."""

import json
import shutil
from base64 import b64encode
from pathlib import Path

import pytest
import sentencepiece
import tiktoken
import tokenizers
from transformers import AutoTokenizer

import pipeline
from tests import tiny
from tests.tiny import BOS, TEMPLATE, VOCAB

TEXTS = ["Hello, world!", "  two  spaces, 12 ", "你好 <s>Hello</s> the<|end|>", "line\nbreak\ttab", "e\u0301 <new>"]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "你好"},
    {"role": "user", "content": "The sea?"},
]


def our_ids(model, prompts, *overrides):
    Path("p.json").write_text(json.dumps([{"prompt": prompt} for prompt in prompts]))
    plan = pipeline.plan([model.override, "prompts.file=p.json", *overrides])
    return [list(prompt.token_ids) for prompt in plan.prompts]


def only_sentencepiece(path):
    (path / "tokenizer.json").unlink()
    (path / "tokenizer.model").write_bytes(tiny.sentencepiece_model())
    tiny.edit_json(path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_bos_token=True)


def as_llama_2_published_it(path):
    only_sentencepiece(path)
    backend = AutoTokenizer.from_pretrained(path).backend_tokenizer
    backend.pre_tokenizer = None
    normalizers = tokenizers.normalizers
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.save(str(path / "tokenizer.json"))


def with_class(name, **config):
    def change(path):
        backend = tokenizers.Tokenizer.from_file(str(path / "tokenizer.json"))
        splitters = [tokenizers.pre_tokenizers.Digits(individual_digits=True), backend.pre_tokenizer]
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(splitters)
        backend.enable_truncation(4)
        backend.enable_padding(length=40, pad_token="<|endoftext|>")
        backend.save(str(path / "tokenizer.json"))
        tiny.edit_json(path / "tokenizer_config.json", tokenizer_class=name, **config)

    return change


@pytest.mark.parametrize(
    "publish",
    [
        only_sentencepiece,
        as_llama_2_published_it,
        with_class("PreTrainedTokenizerFast"),
        with_class("PreTrainedTokenizerFast", additional_special_tokens=["<new>"]),
        with_class("PreTrainedTokenizerFast", add_bos_token=False, add_eos_token=True),
        with_class("PreTrainedTokenizerFast", split_special_tokens=True),
        with_class("GPT2Tokenizer"),
        with_class("GPT2Tokenizer", add_prefix_space=True),
        with_class("Qwen2Tokenizer"),
    ],
)
def test_ids_equal_auto_tokenizers(own_llama, publish):
    tiny.save_tokenizer(own_llama.path, chat_template=TEMPLATE)
    publish(own_llama.path)
    auto = AutoTokenizer.from_pretrained(own_llama.path)
    assert our_ids(own_llama, TEXTS, "prompts.chat=false") == [auto(text).input_ids for text in TEXTS]
    texts = [text for text in TEXTS if "<" not in text]  # in a message, a control token's spelling stays text
    chats = [[{"role": "user", "content": text}] for text in [*texts, "e\u0301 <b>"]] + [CHAT]
    expected = [auto.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats]
    assert our_ids(own_llama, [*texts, "e\u0301 <b>", CHAT]) == expected


@pytest.mark.parametrize("label", ["LlamaTokenizerFast", "CodeLlamaTokenizer", "GemmaTokenizer", "GPT2Tokenizer", None])
def test_a_byte_level_file_is_used_as_it_is_whatever_its_label(own_llama, label):
    backend, steps = tokenizers.Tokenizer.from_str(tiny._bpe()), tokenizers.pre_tokenizers
    in_threes = steps.Split(tokenizers.Regex(".{1,3}"), "isolated")
    backend.pre_tokenizer = steps.Sequence([in_threes, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    tiny.save_tokenizer(own_llama.path, tokenizer_class=label)
    backend.save(str(own_llama.path / "tokenizer.json"))
    assert our_ids(own_llama, tiny.CORPUS[:4]) == [backend.encode(text).ids for text in tiny.CORPUS[:4]]


def only_tekken(path, version):
    """Returns tiktoken's encoding of the same file, which is what mistral-common uses."""
    words = [b"he", b" t", b"th", b" the", b"the", b"ll", b"ell", b"Hell", b"  ", "你".encode()[:2], b"past the end"]
    pieces, pattern = [*(bytes([byte]) for byte in range(256)), *words], r" ?\p{L}+|\p{N}|\s+(?!\S)|\s+|."
    config = {"pattern": pattern, "default_vocab_size": 29 + len(pieces), "default_num_special_tokens": 30}
    vocab = [{"rank": n, "token_bytes": b64encode(piece).decode(), "token_str": None} for n, piece in enumerate(pieces)]
    for file in path.glob("tokenizer*"):
        file.unlink()
    (path / "tekken.json").write_text(json.dumps({"config": config | {"version": version}, "vocab": vocab}))
    ranks = {piece: rank for rank, piece in enumerate(pieces[:-1])}
    encoding = tiktoken.Encoding("tiny", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    return lambda text: [token + 30 for token in encoding.encode(text)]


@pytest.mark.parametrize("version", ["v3", "v7"])
def test_a_folder_with_only_tekken_json(own_llama, refusal, version):
    ids = only_tekken(own_llama.path, version)
    assert our_ids(own_llama, TEXTS, "prompts.chat=false") == [[BOS, *ids(text)] for text in TEXTS]
    first = [3, *ids("Hello"), 4, *ids("你好"), 2]
    expected = {  # as mistral-common 1.13 lays them out
        "v3": [BOS, *first, 3, *ids("Be brief.\n\nThe sea?"), 4],
        "v7": [BOS, 17, *ids("Be brief."), 18, *first, 3, *ids("The sea?"), 4],
    }
    assert our_ids(own_llama, [CHAT, "[INST]"]) == [expected[version], [BOS, 3, *ids("[INST]"), 4]]
    (own_llama.path / "chat_template.jinja").write_text("{{ bos_token }}[INST] {{ messages[0].content }}")
    assert our_ids(own_llama, ["the"]) == [[BOS, 3, *ids(" the")]]
    (own_llama.path / "tekken.json").write_text("{}")
    assert "tekken.json cannot be read" in refusal(own_llama.override)


def test_a_template_in_its_own_file_travels_with_the_engine_and_gives_one_bos(cli, own_llama):
    template = "{% generation %}" + TEMPLATE + "{% endgeneration %}\n  {% if true %}{{ ['é'] | tojson }}{% endif %}"
    (own_llama.path / "chat_template.jinja").write_text(template)
    chat = [{"role": "user", "content": "Hi"}]
    auto = AutoTokenizer.from_pretrained(own_llama.path)
    expected = auto.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    engine = pipeline.run([own_llama.override], until="build").stages["build"].path
    shutil.rmtree(own_llama.path)

    (row,) = cli("run", f"engine={engine}", "prompts.text=Hi", "generation.max_new_tokens=1").rows
    assert row["prompt_token_ids"] == expected
    assert expected.count(BOS) == 1
    with pipeline.load([f"engine={engine}"]) as loaded:
        assert [list(row.prompt_token_ids) for row in loaded.generate(["Hi", chat])] == [expected] * 2


def test_a_template_that_objects_is_quoted(refusal, own_llama):
    tiny.save_tokenizer(own_llama.path, chat_template="{{ raise_exception('Roles must alternate') }}")
    assert "Roles must alternate" in refusal(own_llama.override, "prompts.text=Hi")


def test_messages_need_a_template(llama):
    with pytest.raises(pipeline.Refused, match="Prompt 2 of 2 is a list of chat messages"):
        our_ids(llama, ["Hi", CHAT])


def test_an_id_beyond_the_embedding_is_refused_by_name(refusal, own_llama):
    auto = AutoTokenizer.from_pretrained(own_llama.path)
    auto.add_tokens(["<fits>", "<tool>"])
    auto.save_pretrained(own_llama.path)
    assert f"the token <tool> (id {VOCAB})" in refusal(own_llama.override, "prompts.text=Use <tool>")
    assert our_ids(own_llama, ["<fits>"]) == [[BOS, VOCAB - 1]]


def test_a_tokenizers_own_code_runs_only_when_trusted(refusal, own_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (own_llama.path / "custom.py").write_text(
        "import pathlib\nfrom transformers import PreTrainedTokenizerFast\n"
        "pathlib.Path('code-ran').touch()\nclass Custom(PreTrainedTokenizerFast): pass\n"
    )
    tiny.save_tokenizer(own_llama.path, tokenizer_class="Custom", auto_map={"AutoTokenizer": [None, "custom.Custom"]})
    assert "model.trust_remote_code=true" in refusal(own_llama.override)
    assert not Path("code-ran").exists()
    assert our_ids(own_llama, ["Hello"], "model.trust_remote_code=true")[0][0] == BOS
    assert Path("code-ran").exists()


def test_another_folders_tokenizer(llama, own_llama):
    only_sentencepiece(own_llama.path)
    assert our_ids(llama, TEXTS, f"model.tokenizer={own_llama.path}") == our_ids(own_llama, TEXTS)


PIECES = sentencepiece.SentencePieceProcessor(model_proto=tiny.sentencepiece_model())
MASK, GMASK, SMASK, SOP, EOP, SYSTEM, USER, ASSISTANT, OBSERVATION = range(VOCAB - 9, VOCAB)
encode = PIECES.encode


@pytest.mark.parametrize(
    ("name", "chat", "plain", "formatted"),
    [
        (
            "baichuan1_13b",
            CHAT,
            encode("Hello"),
            [*encode("Be brief."), 195, *encode("Hello"), 196, *encode("你好"), 195, *encode("The sea?"), 196],
        ),
        (
            "chatglm2",
            CHAT[1:],
            [GMASK, SOP, *encode("Hello")],
            [GMASK, SOP, *encode("[Round 1]\n\n问：Hello\n\n答：你好\n\n[Round 2]\n\n问：The sea?\n\n答：")],
        ),
        (
            "chatglm3",
            CHAT[:2],
            [GMASK, SOP, *encode("Hello")],
            [GMASK, SOP, SYSTEM, *encode("\n"), *encode("Be brief."), USER, *encode("\n"), *encode("Hello"), ASSISTANT],
        ),
    ],
)
def test_chat_formats_that_are_published_as_code(cli, family, name, chat, plain, formatted):
    model = family(name)
    assert our_ids(model, ["Hello"], "prompts.chat=false") == [plain]
    assert our_ids(model, [chat]) == [formatted]
    (row,) = cli("run", model.override, "prompts.file=p.json", "generation.max_new_tokens=20").rows
    assert row["prompt"] == chat
    assert row["text"] == PIECES.decode([token for token in row["token_ids"] if 0 < token < MASK])
