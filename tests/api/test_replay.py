"""A record is enough to repeat a run, or to finish it."""

import itertools
import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import pipeline
from pipeline.api.recorded import compose_from_record
from pipeline.api.sweep_plan import plan_sweep
from tests import tiny
from tests.config.test_config import write

SHORT = "generation.max_new_tokens=8"


def latest():
    return Path("outputs/latest").resolve()


def change_weights(model):
    weights = load_file(model.path / "model.safetensors")
    weights["model.norm.weight"] *= -1
    save_file(weights, model.path / "model.safetensors", {"format": "pt"})


def test_from_another_folder_when_all_but_the_record_has_gone(cli, llama, tmp_path, monkeypatch):
    shutil.copytree(llama.path, "tokenizer")
    write("conf/dtype/mine.yaml", "weights: int8")
    write("recipes/mine.yaml", "dtype: mine\ngeneration: {temperature: 0.9, seed: 7, stop: '${x}'}")
    write("asks.jsonl", '"cost ${x}"\n"  two\\r\\nlines\\u2028 "\n')
    asked = ["recipe=mine", llama.override, "model.tokenizer=tokenizer", "prompts.file=asks.jsonl", SHORT]
    rows, before = cli("run", *asked).rows, latest()
    record = shutil.copytree(before, tmp_path / "kept" / "a record")
    for name in ("conf", "recipes", "outputs"):
        shutil.rmtree(name)
    write("asks.jsonl", '"something else"')
    monkeypatch.chdir(record.parent)
    write("conf/config.yaml", "not: [valid")

    outcome = cli("replay", "a record")
    assert (outcome.rows, outcome.statuses) == (rows, ["done", "done", "done", "skipped"])
    assert "the same for 2 prompts of 2" in outcome.out
    assert json.loads((latest() / "replay.json").read_text())["differences"] == {}
    assert cli("replay", "outputs/latest").rows == rows


def test_what_changed_is_reported(cli, own_llama):
    cli("run", own_llama.override, SHORT)
    record = latest()
    result = json.loads((record / "result.json").read_text())
    versions, hardware = result["versions"] | {"onnxruntime": "0.1"}, result["hardware"] | {"cpu": "Z80"}
    tiny.edit_json(record / "result.json", versions=versions, hardware=hardware)
    change_weights(own_llama)
    tiny.edit_json(own_llama.path / "config.json", rms_norm_eps=1e-4)
    cli("replay", record, f"model.source={own_llama.path}")
    cli("replay", record, f"model.tokenizer={own_llama.path}", code=3)  # that asks for no other weights
    outcome = cli("replay", record, "--json", code=3)
    told = json.loads(outcome.out)
    assert told["same_model"] is False
    assert (told["same_tokens"], set(told["differences"])) == (False, {"weights", "model config", "onnxruntime", "cpu"})
    assert "DIFFERENT for 3 prompts of 3" in outcome.err
    assert "differs at token 1" in outcome.err
    assert "cpu: Z80 →" in outcome.err


def test_overrides_go_over_the_record(cli, refusal, llama):
    cli("run", llama.override, SHORT, "limits.max_input_len=100")
    record = latest()
    outcome = cli("replay", record, "parallel=tp2", "generation.num_beams=2")
    assert (outcome.result["world_size"], "parallel.tp: 1 → 2" in outcome.out) == (2, True)
    for row in outcome.rows:
        assert tuple(row["token_ids"]) == llama.generate(row["prompt_token_ids"], 8, num_beams=2)
    outcome = cli("replay", record, "prompts.text=Hi")
    assert ([row["prompt"] for row in outcome.rows], outcome.statuses[1]) == (["Hi"], "cached")
    assert "not compared" in outcome.out
    assert "max_input_len=100 (set in the record" in refusal("replay", record, f"prompts.text={'dog, ' * 200}")


def test_what_was_auto_is_pinned_but_for_the_machines_part(cli, llama):
    cli("build", llama.override, "hardware.memory_gib=8")
    request = json.loads((latest() / "request.json").read_text())
    elsewhere = {"launch.threads": 96, "limits.max_batch_size": 2}
    tiny.edit_json(latest() / "request.json", settings=request["settings"] | elsewhere)
    values = compose_from_record(latest())[0].values
    pinned = [values[key] for key in ("backend.name", "dtype.compute", "limits.max_batch_size", "launch.threads")]
    assert pinned == ["numba", "float32", 2, "auto"]


def test_a_given_engine_replays_without_its_model(cli, own_llama):
    engine = cli("build", own_llama.override).result["stages"]["build"]["path"]
    cli("run", f"engine={engine}", SHORT)
    shutil.rmtree(own_llama.path)
    assert "the same for 3 prompts" in cli("replay", "outputs/latest").out


@pytest.mark.parametrize(
    ("file", "content", "said"),
    [
        ("request.json", None, "is not the record of a run"),
        ("request.json", '{"format_version": 2}', "format version 2, and this release reads up to 1"),
        ("request.json", '{"format_vers', "request.json cannot be read"),
        ("prompts.jsonl", "{", "prompts.jsonl cannot be read"),
        ("result.json", "[]", "result.json cannot be read"),
    ],
)
def test_a_damaged_record_is_refused(cli, refusal, llama, file, content, said):
    cli("convert", llama.override)
    (latest() / file).write_text(content) if content else (latest() / file).unlink()
    assert said in refusal("replay", "outputs/latest")


@pytest.fixture(scope="module")
def answered(llama, tmp_path_factory):
    return pipeline.run([llama.override, SHORT, f"output_dir={tmp_path_factory.mktemp('answered')}"], until="run").path


def as_first_released(record):
    """Without the digest of its prompts, or their date."""
    request, plan = (json.loads((record / name).read_text()) for name in ("request.json", "plan.json"))
    del request["prompts"], request["settings"]["prompts.date"], plan["workload"]["date"]
    (record / "request.json").write_text(json.dumps(request))
    (record / "plan.json").write_text(json.dumps(plan))


EDITS = {
    "cut": lambda lines: lines[:1],
    "beheaded": lambda lines: lines[1:],
    "emptied": lambda lines: [],
    "doubled": lambda lines: lines * 2,
    "reversed": lambda lines: lines[::-1],
}


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("file", ["prompts.jsonl", "generations.jsonl"])
def test_a_record_whose_lines_were_edited_is_damaged(refusal, answered, file, released):
    record = Path(shutil.copytree(answered, "record"))
    if released:
        as_first_released(record)
    lines = (record / file).read_bytes().splitlines(keepends=True)
    for edit in EDITS.values():
        (record / file).write_bytes(b"".join(edit(lines)))
        assert f"{file} is damaged" in refusal("replay", record)
    (record / "result.json").unlink()
    if file == "prompts.jsonl":
        assert f"{file} is damaged" in refusal("resume", record)


def test_a_record_saved_with_other_line_ends_is_whole(answered):
    prompts = Path(shutil.copytree(answered, "record")) / "prompts.jsonl"
    prompts.write_bytes(prompts.read_bytes().replace(b"\n", b"\r\n"))
    assert compose_from_record(prompts.parent)[0].prompts[1] == compose_from_record(answered)[0].prompts[1]


@pytest.fixture
def set_clock(monkeypatch):
    def to(*moment):
        stopped = type("Stopped", (datetime,), {"now": staticmethod(lambda: datetime(*moment))})
        for module in ("requests.dates", "models.tokenizer.standard"):
            monkeypatch.setattr(f"pipeline.{module}.datetime", stopped)

    return to


def test_a_template_that_prints_the_date_prints_the_records_on_a_later_day(cli, refusal, own_llama, set_clock):
    def first_prompt(*words):
        return decode(pipeline.plan([*asked, *words]).prompts[0].token_ids)

    tiny.save_tokenizer(own_llama.path, chat_template="{{ strftime_now('%d %b %Y') }}" + tiny.TEMPLATE)
    decode = Tokenizer.from_file(str(own_llama.path / "tokenizer.json")).decode
    asked = [own_llama.override, SHORT, "evaluate=speed", "evaluate.repeats=1", "evaluate.tolerance=1e6"]
    set_clock(2024, 7, 26, 9, 30)
    rows, record = cli(*asked).rows, latest()
    assert decode(rows[0]["prompt_token_ids"]).startswith("26 Jul 2024")

    set_clock(2025, 1, 31)
    assert first_prompt().startswith("31 Jan 2025")
    assert first_prompt("prompts.date=2020-02-03").startswith("03 Feb 2020")
    assert "prompts.date=soon is not a date" in refusal(*asked, "prompts.date=soon")
    outcome = cli("replay", record, "--json")
    assert (outcome.rows, json.loads(outcome.out)["differences"]) == (rows, {})
    assert first_prompt(f"evaluate.baseline={record}").startswith("26 Jul 2024")

    as_first_released(record)
    tiny.edit_json(record / "result.json", started=datetime(2024, 7, 26, 9, 30).astimezone(UTC).isoformat())
    assert cli("replay", record).rows == rows
    assert first_prompt(f"evaluate.baseline={record}").startswith("26 Jul 2024")


@pytest.mark.parametrize(
    ("printed", "kept"),
    [("strftime_now('%d')", "2024-07-26"), ("strftime_now('%H')", "the moment"), ("'no date'", None)],
)
def test_as_much_of_the_date_is_kept_as_the_template_prints(own_llama, set_clock, printed, kept):
    tiny.save_tokenizer(own_llama.path, chat_template="{{ " + printed + " }}" + tiny.TEMPLATE)
    set_clock(2024, 7, 26, 9, 30)
    kept = datetime(2024, 7, 26, 9, 30).astimezone().isoformat() if kept == "the moment" else kept
    assert pipeline.plan([own_llama.override]).settings["prompts.date"] == kept


def test_a_sweeps_points_share_one_moment(own_llama, monkeypatch):
    ticks = itertools.count()
    ticking = type("Ticking", (datetime,), {"now": staticmethod(lambda: datetime(2024, 7, 26, 9, next(ticks)))})
    for module in ("requests.dates", "api.sweep_plan"):
        monkeypatch.setattr(f"pipeline.{module}.datetime", ticking)
    tiny.save_tokenizer(own_llama.path, chat_template="{{ strftime_now('%H:%M') }}" + tiny.TEMPLATE)
    first, second = plan_sweep([own_llama.override, "dtype=float32,int8"]).points
    assert "T09:00" in first.plan.workload.date == second.plan.workload.date


def test_a_sweep_is_replayed_by_the_point(cli, refusal, llama):
    cli("-m", "convert", llama.override, "parallel=tp1,tp2")
    assert "such as outputs/latest/001" in refusal("replay", "outputs/latest")
    assert "tp 2" in cli("replay", "outputs/latest/002").out


def test_resume_finishes_a_run_in_its_own_folder_once(cli, llama):
    rows, record = cli("run", llama.override, SHORT).rows, latest()
    kept = rows[1] | {"text": "from the first attempt"}
    (record / "generations.partial.jsonl").write_text(json.dumps(kept) + "\n")
    for name in ("generations.jsonl", "result.json"):
        (record / name).unlink()
    assert cli("resume", record).rows == [rows[0], kept, rows[2]]
    assert json.loads(cli("resume", record, "--json").out)["status"] == "ok"
    assert "nothing is left to run" in cli("resume", record).out
    assert list(Path("outputs/runs").iterdir()) == [Path("outputs/runs", record.name)]


def test_a_replay_refuses_a_bound_and_a_point_that_never_ran(cli, llama):
    cli("-m", "run", llama.override, "parallel.tp=1,99", "generation.max_new_tokens=2", code=2)
    assert "pipeline report" in cli("replay", "outputs/latest/001", "select.max.kl=1", code=2).err
    assert "It was refused: parallel.tp=99" in cli("replay", "outputs/latest/002", code=2).err
