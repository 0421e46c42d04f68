import json
from pathlib import Path

import pytest

from pipeline.config.compose import compose
from pipeline.importing.importer import InputScript, import_scripts
from pipeline.importing.shell.interpreter import Shell
from pipeline.importing.step_reader import read_step

CONVERT = "python convert_checkpoint.py --model_dir ./m --output_dir ckpt"
BUILD = "trtllm-build --checkpoint_dir ckpt --output_dir engine"
RUN = "python run.py --engine_dir engine --max_output_len 8"
QWEN = "Qwen/Qwen3-8B"  # which has a preset, and so plans without the hub


@pytest.fixture
def imported(cli):
    """imported(*lines) imports a script, saves the recipe as recipe.yaml, and returns the command's outcome."""

    def call(*lines, name="old.sh", before=()):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("\n".join(lines), encoding="utf-8")
        outcome = cli("import", *before, name)
        Path("recipe.yaml").write_text(outcome.out, encoding="utf-8")
        return outcome

    return call


@pytest.fixture
def planned(cli):
    """planned(*keys) returns these settings from the plan of recipe.yaml for an H100."""

    def call(*keys):
        plan = json.loads(cli("plan", "recipe=recipe.yaml", "hardware=h100", "--json").out)
        return {key: plan["settings"][key] for key in keys}

    return call


def settings(*keys):
    """Returns these settings of recipe.yaml. A model is supplied if the script names none."""
    overrides = ["recipe=recipe.yaml"]
    if "source: ???" in Path("recipe.yaml").read_text(encoding="utf-8") and "model.source" not in keys:
        overrides.append("model.source=./m")
    values = compose(overrides).values
    return {key: values[key] for key in keys}


def report(name="old.sh"):
    """Returns the result of importing the script that `imported` saved, with its notes by kind."""
    return import_scripts([InputScript(Path(name).read_text(encoding="utf-8"), path=Path(name))])


def steps_of(script):
    """Returns the script's steps as they are read, before any is linked to another or merged into settings."""
    shell = Shell()
    shell.read(script)
    return [read_step(command) for command in shell.commands]


def in_one_note(notes, facts):
    """Returns whether one of the notes holds all the facts."""
    return any(all(fact in note for fact in facts) for note in notes)


def on_one_line(text, words):
    """Returns whether one line of the text holds all the words."""
    return in_one_note(text.splitlines(), words)


def undecided(outcome):
    """Returns the settings that the recipe's first line says are still to be set."""
    first = outcome.out.partition("\n")[0]
    return first.removeprefix("# Still to be set: ").split(", ") if first.startswith("#") else []
