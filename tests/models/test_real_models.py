"""Published weights, from the hub."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pipeline
from tests.conftest import command
from tests.tiny import Tiny

pytestmark = pytest.mark.slow

MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
PROMPTS = ["What is the capital of France?", "In  1969, two astronauts", "def fibonacci(n):"]


@pytest.mark.parametrize("backend", ["numba", "onnxruntime"])
def test_the_main_job(backend):
    outcome = command("parallel=tp2", "hardware=cpu", f"backend={backend}")
    assert (outcome.result["world_size"], outcome.result["metrics"]["top1_agreement"]) == (2, 1)
    assert "Paris" in outcome.rows[0]["text"]


@pytest.mark.parametrize("preset", MODELS)
def test_tokens_equal_transformers_at_every_layout(preset):
    tokenizer = AutoTokenizer.from_pretrained(MODELS[preset])
    reference = Tiny(None, AutoModelForCausalLM.from_pretrained(MODELS[preset], dtype=torch.float32))
    prompts = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, return_dict=False
        )
        if tokenizer.chat_template
        else tokenizer(text).input_ids
        for text in PROMPTS
    ]
    expected = {beams: [reference.generate(ids, 24, num_beams=beams) for ids in prompts] for beams in (1, 2)}
    for layout in ("tp1", "tp2", "pp2", "tp2pp2"):
        with pipeline.load([f"model={preset}", f"parallel={layout}", "limits.max_beam_width=2"]) as engine:
            for beams, tokens in expected.items():
                rows = engine.generate(PROMPTS, max_new_tokens=24, num_beams=beams)
                assert [list(row.prompt_token_ids) for row in rows] == prompts
                assert [row.token_ids for row in rows] == tokens, (layout, beams)


def test_logits_in_the_thousands_meet_the_default_bounds():
    """Pythia's are so large that float32's own rounding comes close to `evaluate.max_logit_error`."""
    assert command("model=EleutherAI/pythia-70m", "hardware=cpu").result["status"] == "ok"


def test_pythia_as_published():
    name = "EleutherAI/pythia-70m"
    reference = Tiny(None, AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
    with pipeline.load([f"model={name}", "parallel=tp2"]) as engine:
        rows = engine.generate(PROMPTS, max_new_tokens=24)
    assert [list(row.prompt_token_ids) for row in rows] == AutoTokenizer.from_pretrained(name)(PROMPTS).input_ids
    assert [row.token_ids for row in rows] == [reference.generate(row.prompt_token_ids, 24) for row in rows]
