"""`pipeline verify` with SmolLM2: every fault fails, whatever the run sampled, and the right engine always passes."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import peft
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from tests import servers
from tests.conftest import command
from tests.verify.others import as_vllm, relayed

pytestmark = pytest.mark.slow
MODEL, OTHER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL = ["launch.threads=1", "limits.max_seq_len=80", "generation.max_new_tokens=12"]
DECODINGS = {"greedy": [], "sampled": ["generation.temperature=0.7", "generation.seed=1"]}


def run_both_ways(cli, *words):
    return {how: cli("run", *SMALL, *words, *more).result["run_dir"] for how, more in DECODINGS.items()}


def light_adapter():
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    torch.manual_seed(0)
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            weight.data = 0.02 * torch.randn_like(weight)
    adapted.save_pretrained("adapter")
    return Path("adapter").absolute()


def other_template():
    """The model's tokenizer, with one word of its template's system message changed."""
    published = Path(snapshot_download(MODEL, allow_patterns=["tokenizer*.json"]))
    Path("tokenizer").mkdir()
    shutil.copyfile(published / "tokenizer.json", "tokenizer/tokenizer.json")
    config = (published / "tokenizer_config.json").read_text()
    Path("tokenizer/tokenizer_config.json").write_text(config.replace("a helpful AI", "a friendly AI"))
    return Path("tokenizer").absolute()


def outcomes(run, url, code):
    said = json.loads(command("verify", run, url, "--json", code=code).out)
    return {finding["check"]: finding["outcome"] for finding in said["verification"]["findings"]}


def test_every_fault_fails_greedy_and_sampled_and_the_right_engine_passes(cli):
    wide = run_both_ways(cli, f"model={MODEL}", "dtype=float32")
    int8 = run_both_ways(cli, f"model={MODEL}", "dtype=int8")
    adapted = run_both_ways(cli, f"model={MODEL}", "dtype=float32", f"model.adapter={light_adapter()}")
    templated = run_both_ways(cli, f"model={MODEL}", "dtype=int8", f"model.tokenizer={other_template()}")
    engines = {
        "float32": [wide["greedy"]],
        "int8": [int8["sampled"]],
        "int4": [f"model={MODEL}", *SMALL, "dtype=int4", "dtype.method=round"],
        "360M": [f"model={OTHER_MODEL}", *SMALL, "dtype=int8"],
    }
    # The runs, the server that they are held to, and the check that must tell without a stated engine.
    faults = [
        (int8, "360M", "logprobs"),
        (int8, "int4", "logprobs"),
        (wide, "int8", "logprobs"),
        (adapted, "float32", "logprobs"),
        (templated, "int8", "prompts"),
    ]
    right = [(wide["greedy"], "float32"), (int8["sampled"], "int8")]

    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        stating, silent = {}, {}
        for name, words in engines.items():
            Path(name).mkdir()
            server = stack.enter_context(servers.serving(*words, folder=Path(name).absolute()))
            stating[name], silent[name] = server.root, stack.enter_context(relayed(server, as_vllm))

        # They run side by side, so the right engine is also tried in other batches and with prefixes to reuse.
        passes = [pool.submit(outcomes, run, stating[name], 0) for _ in range(3) for run, name in right]
        silent_passes = [pool.submit(outcomes, run, silent[name], 0) for run, name in right]
        failures = []
        for runs, name, check in faults:
            failures += [(pool.submit(outcomes, run, silent[name], 3), check) for run in runs.values()]
            failures.append((pool.submit(outcomes, runs["sampled"], stating[name], 3), "engine"))

        assert [set(done.result().values()) for done in passes] == [{"ok"}] * len(passes)
        assert [done.result()["logprobs"] for done in silent_passes] == ["ok"] * len(right)
        assert [done.result()[check] for done, check in failures] == ["differs"] * len(failures)
