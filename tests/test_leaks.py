"""Markers are planted in prompts, answers, paths and secrets, and every byte that leaves is searched for them."""

import json
import shutil
import stat
import zipfile
from pathlib import Path

import msgspec
import pytest
import yaml

import pipeline
from pipeline.config.compose import compose
from pipeline.config.keys import setting_of
from pipeline.config.overrides import without_secrets
from pipeline.errors import Refused
from pipeline.serve.export.results import read_results_plan
from pipeline.stages.observer import Observer
from tests import servers, tiny
from tests.trtllm import WIDE

PROMPT, SYSTEM, ARGUMENT, PLACE = "quokka-prompt", "wombat-system", "numbat-argument", "bilby-folder"
SHORT = "generation.max_new_tokens=16"
ASKED = (f"prompts.text={PROMPT}", f"prompts.system={SYSTEM}", f"prompts.template_args.passage={ARGUMENT}", SHORT)


@pytest.fixture(scope="module")
def model(llama, tmp_path_factory):
    return servers.chatty(llama, tmp_path_factory.mktemp(PLACE))


def contents(folder):
    """Returns the bytes of each file, by its name in the folder."""
    found = {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}
    for wheel in Path(folder).glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            found |= {f"{wheel.name}/{name}": archive.read(name) for name in archive.namelist()}
    return found


def holding(files, text):
    """Returns the names of the files that hold the text, as it is or as JSON writes it."""
    forms = {text.encode(), json.dumps(text)[1:-1].encode(), msgspec.json.encode(text)[1:-1]}
    return sorted(name for name, data in files.items() if any(form in data for form in forms))


@pytest.fixture
def sent(monkeypatch):
    """All that would go to the tracker: each entry, and each of its files."""
    files = {}

    def deliver(entries, *_):
        for number, entry in enumerate(entries):
            files[f"{number}/entry"] = msgspec.json.encode(entry)
            files.update({f"{number}/{Path(file).name}": Path(file).read_bytes() for file in entry.files})

    monkeypatch.setattr("pipeline.tracking.deliver", deliver)
    return files


def test_an_export_holds_no_prompt_answer_or_path_unless_asked(cli, model):
    checked = [model.override, *ASKED, "evaluate=accuracy"]
    cli(*checked)
    answer = cli(*checked, "evaluate.baseline=outputs/latest").rows[0]["text"]  # its plan has the baseline's answers
    assert len(answer) > 8

    cli("export", "outputs/latest", "serve.export_dir=plain")
    files = contents("plain")
    assert [holding(files, text) for text in (PROMPT, answer, PLACE, str(Path.cwd()))] == [[]] * 4
    assert holding(files, SYSTEM) == holding(files, ARGUMENT) == ["serve.yaml"]
    assert "results/generations.jsonl" not in files
    assert files["results/probes.json"] == Path("outputs/latest/probes.json").read_bytes()
    assert all(file.stat().st_mode & stat.S_IROTH for file in [Path("plain"), *Path("plain").rglob("*")])
    settings = read_results_plan(Path("plain")).settings
    assert (settings["prompts.system"], settings["prompts.template_args"]) == (SYSTEM, {"passage": ARGUMENT})
    assert pipeline.plan(["engine=plain/engine"]).source.title == "llama"

    cli("export", "outputs/latest", "serve.export_dir=other", "prompts.system=Be brief.")
    assert holding(contents("other"), SYSTEM) == []
    with pytest.raises(Refused, match=r"prompts\.system"):
        read_results_plan(Path("other"))

    cli("export", "outputs/latest", "serve.export_dir=whole", "serve.export_answers=true")
    rows = Path("whole/results/generations.jsonl")
    assert rows.read_bytes() == Path("outputs/latest/generations.jsonl").read_bytes()
    assert not any(Path("whole", name).stat().st_mode & 0o077 for name in holding(contents("whole"), PROMPT))


def test_a_toolchains_script_gets_the_prompts_only_if_asked(cli, tmp_path):
    asked = ["export", tiny.native(tmp_path / "model", "llama", **WIDE).override, "backend=trtllm", ASKED[0]]
    cli(*asked, "serve.export_dir=plain")
    cli(*asked, "serve.export_dir=whole", "serve.export_answers=true")
    assert json.loads(Path("plain/job.json").read_text())["prompts"] == []
    assert [holding(contents(folder), PROMPT) for folder in ("plain", "whole")] == [[], ["job.json"]]


def test_a_tracker_gets_no_prompt_or_answer_unless_asked(cli, model, sent):
    answer = cli(model.override, *ASKED, "evaluate=accuracy", "track=mlflow").rows[0]["text"]
    assert {"0/report.html", "0/summary.md", "0/result.json", "0/plan.json", "0/config.yaml"} < sent.keys()
    assert [holding(sent, text) for text in (PROMPT, SYSTEM, ARGUMENT, answer)] == [[]] * 4
    assert json.loads(sent["0/entry"])["metrics"]["top1_agreement"] == 1

    Path("outputs/latest/task_samples.jsonl").write_text(json.dumps({"prompt": PROMPT}))
    cli("resume", "outputs/latest")
    assert holding(sent, PROMPT) == []

    cli("resume", "outputs/latest", "track.answers=true")
    assert "0/task_samples.jsonl" in holding(sent, PROMPT)
    assert {"0/report.html", "0/summary.md"} < set(holding(sent, PROMPT))
    assert "0/result.json" in holding(sent, answer)
    assert json.loads(sent["0/entry"])["settings"]["prompts.system"] == SYSTEM


def test_a_sweep_sends_no_prompt_of_any_point(cli, model, sent):
    Path("asks.jsonl").write_text(json.dumps({"prompt": PROMPT}))
    Path("broken.csv").write_text(f"{PROMPT},b\nc,d\n")  # its refusal names the columns
    swept = ["prompts.file=asks.jsonl,broken.csv", f"prompts.template_args.passage={ARGUMENT},other", ASKED[1]]
    cli("run", "-m", model.override, *swept, SHORT, "track=mlflow", code=2)
    record = contents(Path("outputs/latest").resolve())
    assert {"report.html", "004/result.json"} < set(holding(record, PROMPT))
    assert len([name for name in sent if name.endswith("entry")]) == 5
    assert [holding(sent, text) for text in (PROMPT, SYSTEM, ARGUMENT)] == [[]] * 3


@pytest.mark.parametrize(
    ("prompt", "error", "is_sent"),
    [
        (f"Tell me of the\n{PROMPT}, at length.", f"Cannot read 'of the {PROMPT}…'", False),
        ("quokka", "Cannot read 'quokka'", False),
        (PROMPT, "The rank ran out of memory", True),
    ],
)
def test_an_error_is_sent_unless_it_quotes_a_prompt(model, sent, prompt, error, is_sent):
    class Breaker(Observer):
        def doing(self, activity):
            raise pipeline.Failed(error)

    with pytest.raises(pipeline.Failed):
        pipeline.run([model.override, f"prompts.text={prompt}", "track=mlflow"], observer=Breaker())
    assert (json.loads(sent["0/entry"])["tags"]["pipeline.error"] == error) == is_sent
    assert holding(sent, "quokka") == []


SECRETS = {
    "tags.api_key": "{}",
    "tags.db": "postgres://u:{}@db/runs",
    "tags.developer_token": "{}",
    "tags.header": "Basic {}",
    "tags.slash": "postgres://u:a/{}@db/runs",
    "tags.link": "https://store/data?v=1&token={}",
    "tags.note": "made with sk-{}",
    "name": "trial hf_{}",
    "vars.credentials.first": "{}",
    "vars.dsn": "'host=db password={}'",
    "backend.options.api_key": "{}",
    "backend.options.remote": "{{token:{}}}",
    "launch.sbatch": "--export=ALL,HF_TOKEN={}",
    "track.experiment": "ghp_{}",
}
SECRET = "x7Kq2mZp9Lw4Rt8Vb3Nc5Y"


@pytest.mark.parametrize("flags", [[], ["-m"]])
def test_a_secret_is_masked_wherever_it_is_typed(cli, llama, sent, flags):
    words = [f"{key}={form.format(SECRET)}" for key, form in SECRETS.items() if not (flags and "," in form)]
    asked = [llama.override, *words, "tags.team=search", "generation.max_new_tokens=2", "track=mlflow"]
    outcomes = [cli("run", *flags, *asked, "track.answers=true")]
    run = Path("outputs/latest/001" if flags else "outputs/latest").resolve()
    tags = json.loads((run / "result.json").read_text())["tags"]
    assert (tags["api_key"], tags["db"], tags["team"]) == ("***", "postgres://***@db/runs", "search")
    (run / "result.json").unlink()
    outcomes += [cli("resume", run), cli("report", run), cli("export", run), cli("runs"), cli("replay", run, "--json")]
    assert json.loads(outcomes[-1].out)["same_tokens"] is True
    outcomes.append(cli(*asked, "--cfg", "job"))
    printed = {"terminal": "".join(each.out + each.err for each in outcomes).encode()}
    assert holding(contents("outputs") | sent | printed, SECRET) == []


@pytest.mark.parametrize("key", ["serve.model_name", "launch.account", "launch.hosts", "model.revision"])
def test_a_key_is_masked_in_a_setting_that_names_something(key):
    word = f"{key}=hf_{SECRET}"
    assert (compose([word]).values[key], without_secrets([word])) == ("***", (f"{key}=***",))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("name", "Basic evaluation"),
        ("name", "sk-to-en-translation-v2"),
        ("tags.sort_key", "latency"),
        ("tags.scales", "per_token:int8"),
        ("tags.time_to_first_token", "fast"),
        ("backend.options.eos_token", "endoftext"),
        ("backend.options.max_num_tokens", 8192),
        ("launch.hosts", "monkey:4"),
        ("model.source", "models/hf_Llama3InstructFinetuned"),
    ],
)
def test_an_ordinary_value_is_not_masked(key, value):
    word = f"{key}={value}"
    assert str(value) in str(compose([word]).values[setting_of(key)])
    assert without_secrets([word]) == (word,)


def test_a_secret_is_masked_where_an_interpolation_copies_it(llama, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", SECRET[::-1])
    recipe = {"vars": {"api_key": SECRET}, "name": "a-${oc.env:SERVICE_TOKEN}", "tags": {"by": "${vars.api_key}"}}
    Path("mine.yaml").write_text(yaml.safe_dump(recipe))
    settings = pipeline.plan([llama.override, "recipe=mine.yaml"]).settings
    assert (settings["name"], settings["tags"]) == ("a-***", {"by": "***"})


@pytest.mark.parametrize(
    "words",
    [
        ["backend=trtllm_torch", "hardware=h100", f"backend.options.hf_token={SECRET}"],
        [f"serve.model_name=sk-{SECRET}"],
        [f"launch.account=hf_{SECRET}"],
        ["launch=slurm", "hardware=h100", f"launch.sbatch=--export=HF_TOKEN={SECRET}"],
    ],
)
def test_a_secret_that_a_program_would_be_given_is_refused_and_not_repeated(cli, llama, words):
    outcome = cli("plan", llama.override, *words, "--json", code=2)
    assert ("holds a secret" in outcome.err, SECRET in outcome.out + outcome.err) == (True, False)


@pytest.mark.parametrize("command", [["runs"], ["cache", "list"]])
def test_a_key_that_is_no_filter_is_refused_without_its_value(cli, command):
    outcome = cli(*command, "--json", "backend.options.password=swordfish", code=2)
    assert "backend.options.password" in outcome.err
    assert "swordfish" not in outcome.err + outcome.out


@pytest.mark.parametrize(
    "words",
    [
        ["plan", "--json", "backend.options.token=[swordfish"],
        ["inspect", "api_key=swordfish"],
        ["import", "--api-key=swordfish"],
        ["report", "https://user:swordfish@127.0.0.1/v1"],
    ],
)
def test_a_secret_in_a_mistyped_command_is_not_repeated(cli, words):
    outcome = cli(*words, code=2)
    assert "swordfish" not in outcome.err + outcome.out


def test_an_old_records_secret_does_not_leave_it(cli, llama, sent):
    cli("run", llama.override, "generation.max_new_tokens=2", "tags.api_key=old-key")
    for file in Path("outputs/latest").glob("*.*"):
        if file.is_file():
            file.write_text(file.read_text().replace("***", SECRET))
    cli("resume", "outputs/latest", "track=mlflow", "track.answers=true")
    cli("export", "outputs/latest", "serve.export_dir=made", "serve.export_answers=true")
    assert sent
    assert holding(contents("made") | sent, SECRET) == []


def test_another_users_record_is_refused_with_the_way_to_share_it(cli, refusal, monkeypatch):
    theirs = Path("outputs/runs/theirs")
    theirs.mkdir(parents=True)
    real_stat = Path.stat

    def denied_inside(path, **options):  # a mode would not stop root
        if path.parent.name == theirs.name:
            raise PermissionError(13, "Permission denied", str(path))
        return real_stat(path, **options)

    monkeypatch.setattr(Path, "stat", denied_inside)
    for command in ("export", "replay", "resume", "report"):
        assert "chmod" in refusal(command, theirs)
    assert [run["status"] for run in json.loads(cli("runs", "--json").out)] == ["damaged"]


@pytest.mark.parametrize("place", [[], ["hydra.run.dir=mine"]])
def test_only_the_owner_can_read_prompts_and_all_can_read_the_engine(cli, model, place):
    Path("mine").mkdir()  # the user's own folder, which others can enter
    cli(model.override, *ASKED, "evaluate=accuracy", *place)
    cli("report", "outputs/latest")

    def others_can_read(file):
        folders = [folder for folder in file.parents if folder != Path()]
        return bool(file.stat().st_mode & 0o044) and all(folder.stat().st_mode & 0o011 for folder in folders)

    private = [*map(Path, holding(contents(Path()), PROMPT)), *Path("outputs/cache").rglob("output.npy")]
    assert {"prompts.jsonl", "generations.jsonl", "driver.log", "report.html", "output.npy"} < {f.name for f in private}
    assert list(filter(others_can_read, private)) == []
    shutil.rmtree("outputs/cache/references")
    assert all(others_can_read(file) for file in Path("outputs/cache").rglob("*") if file.is_file())
