"""The probes that every run records."""

import json
from pathlib import Path

import msgspec
import numpy as np
import pytest
from scipy.special import log_softmax

from pipeline.backends.tensorrt.library import RTX
from pipeline.client import ModelCard
from pipeline.spec.identity import EngineIdentity
from pipeline.verify.engine import compare_engines
from tests import servers

SECRET = "the dog sleeps"


def probes(folder="outputs/latest"):
    return json.loads(Path(folder, "probes.json").read_text())["probes"]


def test_a_sampled_runs_probes_are_greedy_and_hold_none_of_its_prompts(cli, llama, tmp_path):
    model = servers.chatty(llama, tmp_path)
    words = [f"prompts.text={SECRET}", f"prompts.system={SECRET}", "limits.max_seq_len=128"]
    cli("run", model.override, *words, "generation.temperature=2", "generation.repetition_penalty=3")
    recorded = probes()
    assert len(recorded) == 3
    assert SECRET not in Path("outputs/latest/probes.json").read_text()
    for probe in recorded:
        prompt, answer = probe["row"]["prompt_token_ids"], probe["row"]["token_ids"]
        assert answer == list(model.generate(prompt, 12))
        text = prompt + answer
        expected = log_softmax(model.logits(text[:-1]), axis=-1)[np.arange(len(text) - 1), text[1:]]
        np.testing.assert_allclose(probe["logprobs"], expected, atol=1e-3)

    cli("run", model.override, "prompts.text=Hello", "prompts.system=Hi", "limits.max_seq_len=128")
    assert probes() == recorded


@pytest.mark.long
def test_probes_change_no_figure_of_the_run(cli, llama, monkeypatch):
    Path("prompts.json").write_text(json.dumps([SECRET * 3 + end for end in ("?", "!")]))
    words = [llama.override, "prompts.file=prompts.json", "limits.max_batch_size=1", "evaluate.parity=false"]
    words += ["evaluate.prefix_reuse=true", "generation.max_new_tokens=4"]

    def figures():
        outcome = cli(*words)
        names = ("cached_tokens", "requests", "input_tokens", "output_tokens")
        return [outcome.result["metrics"][name] for name in names], outcome.rows

    with_probes = figures()
    assert len(probes()) == 3
    monkeypatch.setattr("pipeline.stages.runner.record_probes", lambda *_: None)
    assert figures() == with_probes


@pytest.mark.long
@pytest.mark.parametrize(("seq_len", "input_len"), [(3, 2), (8, 3), (40, 39)])
def test_probes_fit_any_limits(cli, llama, seq_len, input_len):
    limits = [f"limits.max_seq_len={seq_len}", f"limits.max_input_len={input_len}", "limits.max_batch_size=1"]
    cli("run", llama.override, "prompts.text=W", "generation.max_new_tokens=1", *limits)
    for probe in probes():
        prompt, answer = probe["row"]["prompt_token_ids"], probe["row"]["token_ids"]
        assert len(prompt) <= input_len
        assert len(prompt) + len(answer) <= seq_len
        assert answer == list(llama.generate(prompt, probe["generation"]["max_new_tokens"]))


@pytest.mark.long
def test_a_gpu_engine_is_identical_only_in_the_same_build_with_fixed_kernels(machine, cli, llama):
    machine("l4")
    cli("run", llama.override, "prompts.text=W", "generation.max_new_tokens=2", "limits.max_seq_len=32")
    recorded = json.loads(Path("outputs/latest/probes.json").read_text())["engine"]
    run = msgspec.convert(recorded, EngineIdentity)
    assert "L4" in run.runtime["device"]
    assert run.runtime["GPU build"]
    assert compare_engines(run, ModelCard("m", engine=recorded), None).is_identical
    rtx = recorded | {"runtime": run.runtime | {f"{RTX.module} version": "1"}}
    assert not compare_engines(msgspec.convert(rtx, EngineIdentity), ModelCard("m", engine=rtx), None).is_identical
    recorded["runtime"]["GPU build"] = "another"
    rebuilt = compare_engines(run, ModelCard("m", engine=recorded), None)
    assert (rebuilt.finding.outcome, rebuilt.is_identical) == ("ok", False)
