"""Only a run that passed is served or exported, and it is served under its own name."""

import json
from pathlib import Path

import pytest
import requests

from tests import servers, tiny
from tests.problems import only_problem

QUICK = ("evaluate.speed=false", "generation.max_new_tokens=8")


@pytest.mark.parametrize(
    ("status", "settings", "code", "reason"),
    [
        ("below_threshold", ["dtype=int4", "evaluate.max_kl=0"], 3, "kl"),
        ("unchecked", ["model.weights=random", "evaluate.speed=true", "evaluate.repeats=1"], 0, "random"),
    ],
)
def test_a_run_that_did_not_pass_is_refused_unless_the_gate_is_skipped(
    cli, refused, llama, status, settings, code, reason
):
    assert cli(llama.override, *QUICK, *settings, code=code).result["status"] == status
    for command in ("serve", "export"):
        problems = refused(command, "outputs/latest", "serve.export_dir=made")
        cause = only_problem(problems, fixes=[{"serve.skip_gate": True}]).cause
        assert (status in cause, reason in cause) == (True, True)
    assert not Path("made").exists()
    cli("export", "outputs/latest", "serve.export_dir=made", "serve.skip_gate=true")
    assert Path("made/launch.sh").exists()


@pytest.mark.parametrize("status", ["failed", "interrupted"])
def test_a_run_that_never_reached_its_checks_is_refused(cli, llama, status):
    cli("run", llama.override, *QUICK)
    tiny.edit_json(Path("outputs/latest/result.json"), status=status)
    assert status in cli("export", "outputs/latest", code=2).err


def test_a_run_that_stopped_short_of_its_baseline_is_refused(cli, llama):
    speed = [llama.override, "evaluate=speed", "generation.max_new_tokens=4"]
    cli(*speed)
    cli("run", *speed, "evaluate.baseline=outputs/latest")
    assert "evaluate.baseline" in cli("export", "outputs/latest", code=2).err
    cli("export", "outputs/latest", "serve.export_dir=made", "serve.skip_gate=true")
    assert json.loads(Path("made/export.json").read_text())["skipped_gate"] is True


@pytest.mark.long
def test_a_fine_tune_is_served_under_its_adapters_name(llama):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(llama.path)
    get_peft_model(base, LoraConfig(target_modules=["q_proj"])).save_pretrained("support")
    with servers.serving(llama.override, "model.adapter=support") as server:
        (card,) = requests.get(f"{server.root}/v1/models", timeout=60).json()["data"]
    assert card["id"] == f"{llama.path.name}+support"
