"""A prompt file as people save it gives the clean file's prompts, or a message that names the cause."""

import codecs
import csv
import io
import json
import os
import re
import tracemalloc
from pathlib import Path

import pytest

import pipeline
from pipeline.models.tokenizer.standard import StandardTokenizer
from pipeline.requests import files as prompt_files
from pipeline.requests.files import read_prompts
from pipeline.spec.work import Message, PromptRow
from tests import tiny
from tests.conftest import command
from tests.problems import only_problem, problems_of

PROMPTS = ["Hello, world", 'Say "你好"; then stop', "007"]
CLEAN = {
    "txt": "\n".join(PROMPTS) + "\n",
    "jsonl": "".join(json.dumps({"id": i, "prompt": p}, ensure_ascii=False) + "\n" for i, p in enumerate(PROMPTS)),
    "json": json.dumps(PROMPTS, indent=1),
    "csv": 'id,prompt\n1,"Hello, world"\n2,"Say ""你好""; then stop"\n3,007\n',
    "tsv": 'prompt\tid\nHello, world\t1\nSay "你好"; then stop\t2\n007\t3\n',
}
SAVED = {
    "as it is": str.encode,
    "byte order mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "UTF-16 and CR LF": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CR CR LF": lambda text: text.replace("\n", "\r\r\n").encode(),
    "blank rows": lambda text: ("\n \n" + text.replace("\n", "\n\n")).encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "another case": lambda text: text.replace("prompt", "PROMPT").encode(),
}


def read(name, data, kind="auto", column=None):
    Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return read_prompts(name, kind, column).prompts


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("suffix", CLEAN)
def test_every_format_however_it_is_saved(suffix, way):
    assert read(f"p.{suffix.upper()}", SAVED[way](CLEAN[suffix])) == PROMPTS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.csv", 'id;Prompt\n1;Hello, world\n;\n2;"Say ""你好""; then stop"\n3;007\n'),
        ("p.csv", 'sep=|\nid|prompt\n1|Hello, world\n2|Say "你好"; then stop\n3|007\n'),
        ("p.csv", "Questions for May, draft 2\n,\n" + CLEAN["csv"]),
        ("p.csv", "Prompts,\n" + CLEAN["csv"]),
        ("p.csv", CLEAN["csv"].replace("\n", "\r")),
        ("p.csv", CLEAN["csv"].replace("\n", ",,\n")),
        ("p.csv", CLEAN["csv"].replace("\n3", "\n\ufeffid,prompt\n3")),
        ("p.csv", CLEAN["tsv"]),
        ("p.csv", 'id, prompt \n1, "Hello, world"\n2, Say "你好"; then stop\n3, 007'),
        ("p.csv", "Question\n" + CLEAN["txt"]),
        ("p.csv", 'prompt\n"Hello, world"\n"Say ""你好""; then stop"\n007'),
        ("p.json", CLEAN["jsonl"]),
        ("p.jsonl", CLEAN["json"]),
        ("p.json", json.dumps({"prompts": PROMPTS})),
        ("p.json", json.dumps([{"text": prompt} for prompt in PROMPTS])),
        ("no-suffix", CLEAN["jsonl"]),
        ("p.json", json.dumps({"version": 1, "data": [{"question": prompt} for prompt in PROMPTS]})),
        ("p.json", f"```json\n{CLEAN['json']}\n```\n"),
        ("p.csv", f"```\n{CLEAN['csv']}```"),
        ("p.tsv", CLEAN["tsv"].replace("\t", " \t ")),
        ("p.txt", CLEAN["txt"].replace("\n", " \t\n")),
    ],
)
def test_spreadsheet_and_json_habits(name, text):
    assert read(name, text) == PROMPTS


def test_a_chosen_column():
    assert read("p.csv", 'prompt,My Notes\nx,"two\r\nlines"', column="my notes") == ["two\nlines"]
    assert read("p.txt", "a\tb\n1\t2", column="b") == ["2"]
    assert read("p.jsonl", '{"prompt": "x", "q": "y"}', column="Q") == ["y"]


def test_messages():
    chat = [{"role": "User", "content": [{"type": "text", "text": "Hi"}]}]
    expected = (Message("user", "Hi"),)
    assert read("p.jsonl", json.dumps({"messages": chat}) + "\n" + json.dumps(chat)) == [expected] * 2
    assert read("p.json", json.dumps([chat, "x"])) == [expected, "x"]


def test_the_shapes_of_published_data_sets():
    expected = [(Message("user", "Hi"), Message("assistant", "Yo"))]
    sharegpt = {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]}
    assert read("p.jsonl", json.dumps(sharegpt)) == expected
    batch = {"custom_id": "1", "body": {"model": "x", "messages": [{"role": "user", "content": "Hi"}]}}
    assert read("p.jsonl", json.dumps(batch), column="body") == [expected[0][:1]]
    with pytest.raises(pipeline.Refused, match=r'"Again".*line 1'):  # the turns are not two prompts
        read("p.jsonl", '{"turns": ["Write", "Again"]}\n' * 2, column="turns")


def saved(rows, suffix):
    if suffix == "jsonl":
        return "\n".join(map(json.dumps, rows))
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]))
    writer.writeheader()
    writer.writerows({key: v if isinstance(v, str) else json.dumps(v) for key, v in row.items()} for row in rows)
    return text.getvalue()


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    "names",
    [
        ("instruction", "context", "response"),
        ("instruction", "input", "output"),
        ("Question", "Context", "answers"),
        ("question", "passage", "label"),
    ],
)
def test_a_task_is_sent_with_its_context(suffix, names):
    task, context, _ = names
    rows = [dict(zip(names, cells, strict=True)) for cells in (("Sum up", "A tale", "x"), ("Greet", "", "y"))]
    name = f"p.{suffix}"
    assert read(name, saved(rows, suffix)) == ["Sum up\n\nA tale", "Greet"]
    (note,) = read_prompts(name, "auto", None).notes
    assert re.findall(r'"(\w+)"', note) == [task, context]
    assert read_prompts(name, "auto", task).prompts == ["Sum up\n\nA tale", "Greet"]
    _, prompts, notes, *_ = read_prompts(name, "auto", None, [context])
    assert (prompts, notes) == (["Sum up", "Greet"], ())


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_every_other_part_of_a_row_is_used_or_named(suffix):
    chat, tools = [{"role": "user", "content": "Hi"}], [{"name": "f"}]
    row = {"id": 1, "System Prompt": "Be brief", "messages": chat, "tools": tools, "chat_template_kwargs": {"x": False}}
    row |= {"tags": ["a", "b"], "level": 5, "notes": "", "answer": "a"}
    expected = PromptRow((Message("user", "Hi"),), "Be brief", {"tools": tools, "x": False})
    name = f"p.{suffix}"
    assert read(name, saved([row], suffix)) == [expected]
    assert re.findall(r'"(\w+)"', read_prompts(name, "auto", None).notes[0]) == ["tags", "level"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question": "Double it", "input": 21}, "Double it\n\n21"),
        ({"query": "Who?", "context": ["One", "Two"]}, "Who?\n\nOne\n\nTwo"),
        ({"system_message": "Be brief", "prompt": "Hi"}, PromptRow("Hi", "Be brief")),
        (
            {"conversations": [{"from": "ChatGPT", "value": "Yes?"}, {"from": "Human", "value": "Hi"}]},
            (Message("assistant", "Yes?"), Message("user", "Hi")),
        ),
    ],
)
def test_other_spellings_of_a_rows_parts(row, expected):
    assert read("p.jsonl", json.dumps(row)) == [expected]


def test_only_bookkeeping_is_left_out_without_a_word():
    read("p.csv", ",prompt,url\n0,Hi,/v1/completions")
    assert not read_prompts("p.csv", "auto", None).notes
    read("p.csv", "prompt,,url,source\nHi,there,cat.png,Salut")
    (note,) = read_prompts("p.csv", "auto", None).notes
    assert re.findall(r'no name|"\w+"', note) == ["no name", '"url"', '"source"']


def test_reasoning_is_not_taken_for_a_messages_text():
    with pytest.raises(pipeline.Refused, match=r"\(thinking\)"):
        read("p.json", json.dumps([{"role": "assistant", "content": [{"type": "thinking", "text": "So"}]}]))


def test_settings_in_a_batch_files_body_or_around_a_list():
    body = {"model": "x", "prompt": "Hi", "chat_template_kwargs": {"x": 1}}
    batch = json.dumps({"custom_id": "1", "body": body})
    assert read("p.jsonl", batch, column="body") == [PromptRow("Hi", None, {"x": 1})]
    around = json.dumps({"system": "Be brief", "prompts": ["a", "b"]})
    assert read("p.json", around) == [PromptRow(text, "Be brief") for text in "ab"]
    assert read("p.jsonl", '{"role": "user", "content": "a"}\n' * 2, column="content") == ["a", "a"]


def test_a_tsv_file_with_and_without_quoting():
    assert read("p.tsv", 'id\tprompt\n1\t"Hi" she said\n2\t"5 nails') == ['"Hi" she said', '"5 nails']
    assert read("p.tsv", 'id\tprompt\n1\t"""Hi""\nshe said"') == ['"Hi"\nshe said']


def test_what_is_taken_as_given_but_seldom_meant_draws_a_note(own_llama):
    tiny.save_tokenizer(own_llama.path, chat_template=tiny.TEMPLATE)
    Path("p.json").write_text('[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]')
    for setting, said in (
        ("prompts.file=p.json", "1 conversation"),
        ("generation.stop=\\n", "backslash"),
        ("generation.stop=[a,b]", "[a,b]"),
    ):
        assert said in pipeline.plan([own_llama.override, setting]).notes[0]
    assert not pipeline.plan([own_llama.override, 'generation.stop=["\\n", "[INST]"]']).notes


def test_lines_are_text():
    lines = ["  indented", "# no comment", "a\u2028b\x0cc", '{"prompt": "x"}', "a\\nb"]
    assert read("p.txt", "\n".join(lines)) == lines
    assert read("p", "[INST] Hi\n[1] See") == ["[INST] Hi", "[1] See"]
    assert read("p", "[1] See\n{} is empty") == ["[1] See", "{} is empty"]
    assert read("p.csv", "a\r\n\r\nb\r\n", "whole") == ["a\n\nb"]


@pytest.mark.parametrize(
    ("name", "data", "facts"),
    [
        ("p.txt", "ok\ncafé".encode("cp1252"), ["line 2", "UTF-8"]),
        ("p.txt", "Hello".encode("utf-16-le"), ["UTF-16", "byte order mark"]),
        ("p.txt", " \n\n", ["prompts.text"]),
        ("p.xlsx", b"PK\x03\x04\x14\x00\x06\x00", ["binary", "plain text"]),
        ("p.txt", "一二\n三".encode("utf-16-le"), ["UTF-16", "byte order mark"]),
        ("p.rtf", "{\\rtf1\\ansi\nHello}", ["rich text", "plain text"]),
        ("p.csv", "a,b\n1,2", ['"a", "b"', "prompts.column"]),
        ("p.csv", "What is it?\nWhy?", ["prompts.format=lines"]),
        ("p.csv", "question,text\n1,2", ['"question" and "text"', "prompts.column"]),
        ("p.jsonl", '{"role": "system", "content": "a"}\n{"role": "user", "content": "b"}', ["prompts.column=content"]),
        ("p.csv", "role,content\nuser,a\nassistant,b", ["line 1", "prompts.column=content"]),
        ("p.jsonl", '{"system": "a", "system_prompt": "b", "prompt": "c"}', ["system messages", "line 1"]),
        ("p.jsonl", '{"system": "a", "messages": [{"role": "system", "content": "b"}]}', ["system messages"]),
        ("p.jsonl", '{"system": 1, "prompt": "c"}', ["system message ", "line 1", "text"]),
        ("p.csv", "prompt,chat_template_kwargs\na,thinking=no", ["chat_template_kwargs", "line 2", "JSON object"]),
        ("p.csv", "messages\n\"[{'role': 'user', 'content': 'a'}]\"", ['"messages"', "line 2", "JSON list"]),
        ("p.json", '[{"role": "user", "content": "a", "name": 7}]', ["name", "text"]),
        ("p.json", '[{"role": "assistant", "tool_calls": [{"id": "a"}]}]', ["tool_calls", "function"]),
        ("p.csv", "id,prompt\n1,Hello, world", ["3 cells", "line 2"]),
        ("p.csv", 'id,prompt\n1,"Hello\n2,there', ["double quote ", "line 2"]),
        ("p.csv", "id,prompt\n1,x\n2,", ['"prompt"', "line 3"]),
        ("p.tsv", 'id\tprompt\n1\t"two\nlines"\n2\t"Hi" she said', ["double quote ", "line 4"]),
        ("p.txt", CLEAN["tsv"], ["prompts.format=csv", "prompts.format=lines"]),
        ("p.yaml", "- one\n- two", ["YAML", "prompts.format=lines"]),
        ("p.json", '["a", "b",\n]', ["JSON", "comma"]),
        ("p.jsonl", '{"prompt": "a"},\n{"prompt": "b"}', ["line 1, column 16", "comma"]),
        ("p.jsonl", '// notes\n{"prompt": "a"}', ["line 1, column 1", "comments"]),
        ("p.jsonl", "{'prompt': 'a'}", ["line 1, column 2", "double quotes"]),
        ("p.csv", "id,prompt\n", ["prompts.text"]),
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": }', ["line 2, column 12"]),
        ("p.jsonl", '{"prompt": "a"}\n\n{"prompt": 7}', [" 7 ", "line 3"]),
        ("p.jsonl", '{"prompt": "a", "prompt": "b"}', ["line 1", "key"]),
        ("p.json", '[{"role": "user", "content": null}]', ["role", "content"]),
        ("p.json", "[" * 100_000, ["line 1", "recursion"]),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(name, data, facts):
    problem = only_problem(problems_of(read, name, data), subject=name)
    assert all(fact in problem.cause for fact in facts), problem


@pytest.mark.parametrize("end", ["", "\n"])
def test_the_book_whose_line_feeds_were_replaced(refused, llama, end):
    book = "Call me.\r\nSome years ago.\r\nNever mind.".replace("\n", "\\n")
    Path("book.txt").write_bytes((book + end).encode())
    cause = only_problem(refused(llama.override, "prompts.file=book.txt"), subject="book.txt").cause
    assert all(fact in cause for fact in ("2 carriage returns", "prompts.format=whole", "prompts.format=lines"))
    assert read_prompts("book.txt", "whole", None).prompts == [book]
    assert len(read_prompts("book.txt", "lines", None).prompts) == 3


def test_standard_input_and_more_prompts_than_the_batch(llama):
    prompts = [f"Prompt {number}" for number in range(21)]
    asked = ["prompts.file=-", "limits.max_batch_size=2", "generation.max_new_tokens=4"]
    outcome = command("run", llama.override, *asked, input="\n".join(prompts))
    assert "21 prompts from standard input" in outcome.out
    assert [row["prompt"] for row in outcome.rows] == prompts
    assert all(tuple(row["token_ids"]) == llama.generate(row["prompt_token_ids"], 4) for row in outcome.rows)


def test_input_past_a_limit_is_refused(refused, llama):
    Path("huge.txt").touch()
    os.truncate("huge.txt", 2**40)
    assert "128 MiB" in only_problem(refused(llama.override, "prompts.file=huge.txt"), subject="huge.txt").cause
    Path("many.txt").write_text("a\n" * (prompt_files.MAX_PROMPTS + 1))
    assert "1,000,000" in only_problem(refused(llama.override, "prompts.file=many.txt"), subject="many.txt").cause
    Path("long.txt").write_text("a" * 8_000_001)
    assert "8,000,000" in only_problem(refused(llama.override, "prompts.file=long.txt"), subject="Prompt 1 of 1").cause
    absent = only_problem(refused(llama.override, "prompts.file=вопросы.txt"), key="prompts.file", value="вопросы.txt")
    assert "No such file" in absent.cause


def test_a_text_and_a_file_cannot_both_be_given(refused, llama):
    Path("p.txt").write_text("Hi")
    problem = only_problem(refused(llama.override, "prompts.text=Hi", "prompts.file=p.txt"), key="prompts.file")
    assert "prompts.text" in problem.cause


@pytest.mark.parametrize("form", ["text", "message", "reasoning"])
def test_a_huge_prompt_is_refused_from_its_beginning(refused, own_llama, monkeypatch, form):
    tiny.save_tokenizer(own_llama.path, chat_template=tiny.TEMPLATE + "{{ messages[0].reasoning_content }}")
    book, lengths, encode = "The dog sleeps. " * 400_000, [], StandardTokenizer.encode
    monkeypatch.setattr(StandardTokenizer, "encode", lambda *a, **how: lengths.append(len(a[1])) or encode(*a, **how))
    message = {"role": "user", "content": book if form == "message" else "a", "reasoning": book * (form != "message")}
    Path("p.json").write_text(json.dumps([book if form == "text" else message]))
    problems = refused(own_llama.override, "prompts.file=p.json", f"prompts.chat={form != 'text'}")
    problem = only_problem(problems, subject="Prompt 1 of 1", fixes=[{"prompts.overflow": "keep_end"}])
    assert problem.limit < problem.value < len(book) / 100
    assert sum(lengths) < len(book) / 100


def test_planning_takes_memory_in_proportion_to_the_prompts(llama):
    def peak(count):
        Path("p.txt").write_text("".join(f"Short prompt {number}\n" for number in range(count)))
        tracemalloc.start()
        assert pipeline.plan([llama.override, "prompts.file=p.txt"]).workload.count == count
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert peak(20_000) - peak(10_000) < 10_000 * 1000
