"""The overview, each command's own help, and every example in it."""

import json
import re
import shlex
from pathlib import Path

import pytest

from pipeline.cli.commands import COMMANDS
from pipeline.cli.flags import FLAGS, SWEEPING_COMMANDS
from tests import servers
from tests.problems import only_problem

SHORT = ("generation.max_new_tokens=2", "evaluate=speed", "evaluate.repeats=1")
# With the stages, these are all of the commands. Each group has a test that runs or plans its examples.
SERVER_EXAMPLES = ("serve", "verify")
RECORD_EXAMPLES = ("export", "inspect", "runs", "report", "resume", "cache", "replay")
TOOL_EXAMPLES = ("import", "completion", "doctor", "install-triton")


def examples(cli, name):
    """Returns the arguments of each example that the help prints, without any redirection."""
    lines = re.findall(r"^  pipeline (.*?)(?: >.*)?$", cli(name, "--help").out, re.MULTILINE)
    assert 2 <= len(lines) <= 3
    return [shlex.split(line) for line in lines]


def test_every_command_is_in_the_overview_and_has_its_examples_tested(cli):
    overview = cli("--help").out
    assert re.findall(r"^  ([a-z-]+)  ", overview, re.MULTILINE) == list(COMMANDS)
    assert len(overview.splitlines()) < 40
    assert cli("-h", "dtype=int8").out == cli("nonsense", "--help").out == overview
    assert set(COMMANDS) == {*SWEEPING_COMMANDS, *SERVER_EXAMPLES, *RECORD_EXAMPLES, *TOOL_EXAMPLES}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_has_only_its_own_flags(cli, refused, name):
    shown = cli(name, "-h").out
    assert shown.startswith(f"Usage: pipeline {name}")
    assert max(map(len, shown.splitlines())) <= 100
    listed = re.findall(r"^  (?:-\w+, )?(--[\w-]+)", shown, re.MULTILINE)
    assert set(COMMANDS[name].flags) <= set(listed)
    if name != "import":  # whose words are another program's
        for flag in FLAGS.values():
            if flag.only_with and flag.name not in listed:
                only_problem(refused(name, flag.name, *(["1"] if flag.metavar else [])), subject=flag.name)


@pytest.mark.parametrize("name", SWEEPING_COMMANDS)
def test_the_examples_of_the_stages_can_be_planned(cli, llama, name):
    Path("my-model").symlink_to(llama.path)
    Path("questions.txt").write_text("Why?\nHow?\n")
    for command, *words in examples(cli, name):
        assert command == name
        if not any(word.startswith("model=") for word in words):
            words.append(llama.override)
        planned = json.loads(cli("plan", *words, "--json").out)
        assert len(planned["points"]) > 1 if "-m" in words else planned["stages"][name.replace("plan", "build")]


@pytest.mark.long
def test_the_examples_that_start_from_a_run(cli, llama):
    cli(llama.override, *SHORT, "name=nightly 1", "tags.team=search")
    for name in RECORD_EXAMPLES:
        for words in examples(cli, name):
            expanded = [match for word in words for match in (Path().glob(word) if "/*" in word else [word])]
            shown = cli(*expanded).out
            assert "nightly 1" in shown if name == "runs" else shown
    assert Path("deployment/launch.sh").is_file()


@pytest.mark.long
def test_the_examples_of_a_server(cli, llama):
    """Only the port is changed, since another program may have the example's."""
    cli(llama.override, *SHORT)
    (_, run), (_, *settings) = examples(cli, "serve")
    run = Path(run).resolve()
    with servers.serving(run) as server:
        for words in examples(cli, "verify"):
            words = [word.replace("http://127.0.0.1:8000/v1", server.where["url"]) for word in words]
            assert cli(*words).out
    assert json.loads(cli("plan", llama.override, *settings, "--json").out)["settings"]["serve.port"] == 9000


def test_the_examples_of_the_tools(cli, llama, monkeypatch):
    Path("build.sh").write_text("vllm serve ./model --tensor-parallel-size 2")
    for words in examples(cli, "import"):
        assert "tp: 2" in cli(*words).out
    for words in examples(cli, "completion"):
        assert "--complete" in cli(*words).out

    plain, deep = examples(cli, "doctor")
    assert "onnxruntime" in cli(*plain).out
    assert deep == ["doctor", "--deep"]  # which test_doctor.py runs

    # tests/serve/test_triton.py really installs it, and serves through it.
    monkeypatch.setattr("pipeline.cli.serving.install_private_triton", lambda: Path("tritonserver"))
    install, (_, *settings) = examples(cli, "install-triton")
    assert cli(*install).out.endswith("tritonserver\n")
    assert json.loads(cli("plan", llama.override, *settings, "--json").out)["settings"]["serve.name"] == "triton"
