"""No guess at a header drops a row, and a column that a question needs is used or refused."""

import json
import re
import tracemalloc
from pathlib import Path

import pytest

import pipeline
from pipeline.requests import files
from pipeline.requests.files import read_prompts
from pipeline.spec.work import Message, PromptRow
from tests.requests.test_prompt_files import read, saved

SAID = ["Hello there", "Play some jazz", "What time is it?", "Turn on the light", "Good night"]
KINDS = ["greeting", "command", "question", "command", "greeting"]
INTENTS = "id,utterance,type\n" + "".join(f"{n},{SAID[n]},{KINDS[n]}\n" for n in range(5))
BOTH_FORMATS = pytest.mark.parametrize("suffix", ["jsonl", "csv"])


def refusal_of(name, text, column=None):
    with pytest.raises(pipeline.Refused) as refused:
        read(name, text, column=column)
    return str(refused.value)


@pytest.mark.parametrize(
    "text",
    [
        INTENTS,
        INTENTS.replace(",", ";"),
        INTENTS.replace("\n", "\n\n"),
        INTENTS.replace("\n2,", "\n\n2,"),
        INTENTS.removeprefix("id"),
        "utterance,type\nHi,question\nBye,greeting\n",
        ",utterance,type\n0,Hi,question\n1,Bye,greeting\n",
        "Intents\n" + INTENTS,
    ],
)
def test_a_value_is_not_taken_for_the_header(text):
    assert "prompts.column" in refusal_of("p.csv", text)
    assert len(read("p.csv", text, column="utterance")) == len(re.findall("greeting|command|question", text))


@pytest.mark.parametrize(
    "text",
    [
        "one\ntwo\nthree\ninput\nfive\n",
        "one\ntwo\n\nprompt\nfive\n",
        "Hello\nSummarize, text, please\nBye\n",
        "1,What time is it?,question\n2,Play some jazz,command\n",
        "Why,question\nPlay,command\nWho,question\n",
        "1,Hello\nid,prompt\n2,Bye\n",
        "prompt\nquestion, please\nyes, thanks\n",
        "prompt\nquestion, answer\nHow?\n",
        "prompt\nquestion, answer, or both?\nyes, both\n",
    ],
)
def test_a_file_whose_header_is_in_doubt_is_refused(text):
    assert "header" in refusal_of("p.csv", text)


def test_a_prompt_that_looks_like_a_header_stays_a_prompt():
    assert read("p.csv", "prompt\nHello\ntext, please\nBye\ninput\n") == ["Hello", "text, please", "Bye", "input"]


@pytest.mark.parametrize("title", ["May\nDraft 2\n", "Report,May\nMade,2025-01-31\n\n", "# May, 2\n# By, Al, Bo\n"])
def test_titles_are_passed_over_and_named(title):
    assert read("p.csv", title + "topic,question,id\nsea,Why?,1\n") == ["Why?"]
    assert "May" in read_prompts("p.csv", "auto", None).notes[0]


@BOTH_FORMATS
@pytest.mark.parametrize(
    "row",
    [
        {"question": "Which is a fruit?", "choices": ["Apple", "Car"]},
        {"question": "Which is a fruit?", "answers": ["Apple", "Car"]},
        {"question": "Which is a fruit?", "A": "Apple", "B": "Car", "C": "Dog"},
        {"question": "Which is a fruit?", "Option 1": "Apple", "Option 2": "Car"},
        {"question": "Who wrote it?", "article": "Al wrote it."},
        {"question": "What is this?", "image_url": "cat.png"},
        {"instruction": "Grade this response.", "response": "Paris"},
        {"prompt": "Translate {sentence} into French", "sentence": "Hi"},
        {"prompt": "Sum up", "text": "A tale"},
        {"prompt": "And then?", "history": "We spoke of Paris"},
        {"prompt": "Hi", "max_tokens": 5, "response_format": {"type": "json_object"}},
    ],
)
def test_a_needed_column_that_cannot_be_sent_is_refused_with_a_fix_that_works(suffix, row):
    prompt, *needed = row
    said = refusal_of(f"p.{suffix}", saved([row | {"id": 1}], suffix))
    assert all(f'"{name}"' in said for name in needed)
    ignored = json.loads(re.search(r"ignore_columns=(\[.*\])", said)[1])
    assert read_prompts(f"p.{suffix}", "auto", None, ignored).prompts == [row[prompt]]


@pytest.mark.parametrize(
    ("value", "column", "name"),
    [
        ({"body": {"prompt": "Hi", "max_tokens": 5}}, "body", "generation.max_new_tokens"),
        ({"utterance": "Which?", "options": ["x", "y"]}, "utterance", '"options"'),
        ({"instruction": "Sum up", "input": "A tale"}, "input", '"instruction"'),
        ({"question": "Who?", "context": {"title": "Al"}}, None, '"context"'),
        ({"messages": [{"role": "user", "content": "Who?"}], "context": "Al"}, None, '"context"'),
        ({"context": "Al", "prompts": ["Who?"]}, None, '"context"'),
        ({"instruction": "Answer", "data": [{"question": "Who?"}]}, None, '"data"'),
        ({"prompt": "Fix it", "tools": ["hammer"]}, None, "function definitions"),
    ],
)
def test_needed_keys_in_other_shapes_of_json(value, column, name):
    assert name in refusal_of("p.json", json.dumps(value), column)


@BOTH_FORMATS
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Who wrote it?", "context": "Al did."}, "Who wrote it?\n\nAl did."),
        ({"prompt": "Al wrote the book. Who?", "context": "Al wrote the book."}, "Al wrote the book. Who?"),
        ({"prompt": "Input: cat\nFrench:", "input": "cat"}, "Input: cat\nFrench:"),
        ({"prompt": "Is it a cat or a dog?", "input": "cat"}, "Is it a cat or a dog?\n\ncat"),
        ({"prompt": "Q: 2+2?\nA:", "question": "2+2?"}, "Q: 2+2?\nA:"),
        ({"prompt": "Which?\nA. 1\nB. 2\nC. 3", "A": "1", "B": "2", "C": "3"}, "Which?\nA. 1\nB. 2\nC. 3"),
        ({"text": "I love this product", "product": "phone"}, "I love this product"),
        ({"index": 0, "prompt": "Hi", "text": "Hello there", "finish_reason": "stop"}, "Hi"),
        ({"prompt": "Apple or Car?", "history": []}, "Apple or Car?"),
        ({"id": 1, "prompt": "Give the answer", "expected": "4", "answer": "4", "label": 0}, "Give the answer"),
        ({"instruction": "Grade this response: Paris", "response": "Good"}, "Grade this response: Paris"),
        ({"prompt": r"GET {id} as \boxed{answer}", "id": 1, "answer": "4"}, r"GET {id} as \boxed{answer}"),
        ({"question": "Who?", "answers": {"text": ["Al", "Bo"]}}, "Who?"),
        ({"instruction": "Say hello to me", "input": "", "text": "### Say hello to me\nHello"}, "Say hello to me"),
        ({"id": 1, "system": "Answer in French", "prompt": "Hi"}, PromptRow("Hi", "Answer in French")),
        ({"id": 1, "system_prompt": "Pirate", "prompt": "Hi"}, PromptRow("Hi", "Pirate")),
    ],
)
def test_what_is_sent(suffix, row, expected):
    assert read(f"p.{suffix}", saved([row], suffix)) == [expected]


@BOTH_FORMATS
@pytest.mark.parametrize(
    "history", [[["Hi", "Yo"]], [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]]
)
def test_a_history_comes_before_the_question(suffix, history):
    expected = (Message("user", "Hi"), Message("assistant", "Yo"), Message("user", "And?"))
    assert read(f"p.{suffix}", saved([{"instruction": "And?", "history": history}], suffix)) == [expected]


@BOTH_FORMATS
@pytest.mark.parametrize("system", ["Windows 11", "payment gateway", "Red Hat Enterprise Linux 9"])
def test_the_name_of_a_system_is_not_a_system_message(suffix, system):
    assert "system_prompt" in refusal_of(f"p.{suffix}", saved([{"id": 1, "system": system, "prompt": "Hi"}], suffix))
    assert read_prompts(f"p.{suffix}", "auto", None, ["system"]).prompts == ["Hi"]


def test_the_command_refuses_choices_until_they_are_ignored(llama, refusal):
    Path("p.csv").write_text("question,choices,expected\nWhich?,x or y,x\n")
    fix = re.search(r"'(prompts.ignore_columns=.*?)'", refusal(llama.override, "prompts.file=p.csv"))[1]
    for given in (fix, "prompts.ignore_columns=choices", "prompts.ignore_columns=[choices,id]"):
        (prompt,) = pipeline.plan([llama.override, "prompts.file=p.csv", given]).prompts
        assert prompt.content == "Which?"


@pytest.mark.parametrize("name", ["p.json", "p"])
@pytest.mark.parametrize("shape", [list, lambda prompts: {"version": [1], "prompts": prompts}])
def test_a_huge_json_list_is_refused_without_being_built(monkeypatch, name, shape):
    monkeypatch.setattr(files, "MAX_PROMPTS", 100)
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 2**22)
    Path(name).write_text(json.dumps(shape([{"prompt": "a,b"}] * 100_000)))
    tracemalloc.start()
    with pytest.raises(pipeline.Refused, match="100 prompts"):
        read_prompts(name, "auto", None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * Path(name).stat().st_size  # its objects would take 12 times the file
    assert len(read(name, json.dumps(shape([{"prompt": "a,b"}] * 100)))) == 100
