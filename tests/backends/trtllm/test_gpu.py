"""Both backends on a real GPU, where TensorRT-LLM is installed. Each check also runs on the stand-in."""

import pytest

import pipeline
from pipeline import backends
from pipeline.system.gpus import survey_gpus
from tests import tiny
from tests.tiny import PROMPTS

# Sizes that the real kernels take.
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
real = pytest.mark.gpu


@pytest.mark.parametrize(
    ("where", "backend", "ranks", "override"),
    [
        pytest.param("stand-in", "trtllm", 1, "dtype=fp16", marks=pytest.mark.slow),
        pytest.param("stand-in", "trtllm", 1, "dtype.kv_cache=fp8", marks=pytest.mark.slow),
        pytest.param("real", "trtllm", 1, "dtype=fp16", marks=real),
        pytest.param("real", "trtllm", 1, "dtype=int8", marks=real),
        pytest.param("real", "trtllm", 1, "generation.num_beams=2", marks=real),
        pytest.param("real", "trtllm", 2, "parallel=tp2", marks=real),
        pytest.param("real", "trtllm", 2, "parallel=pp2", marks=real),
        pytest.param("real", "trtllm_torch", 1, "dtype=auto", marks=real),
        pytest.param("real", "trtllm_torch", 1, "generation.num_beams=2", marks=real),
        pytest.param("real", "trtllm_torch", 2, "parallel=tp2", marks=real),
    ],
)
def test_a_run_agrees_with_transformers(request, tmp_path, where, backend, ranks, override):
    if where == "stand-in":
        request.getfixturevalue("toolchain")
    elif len((here := survey_gpus()).gpus) < ranks:
        pytest.skip(f"needs {ranks} GPUs: {here.why_none or f'there are {len(here.gpus)}'}")
    elif missing := backends.get_backend(backend).missing():
        pytest.skip(missing[0].sentence())
    model = tiny.native(tmp_path / "model", "llama", **SHAPE)
    tiny.edit_json(model.path / "config.json", dtype="float16", torch_dtype="float16")
    settings = [f"backend={backend}", override, "limits.max_batch_size=2", "generation.max_new_tokens=16"]
    run = pipeline.run([model.override, *settings, f"prompts.text={PROMPTS[1]}", "evaluate.parity=true"])
    assert (run.status, run.result.world_size) == ("ok", ranks)
    # Half precision may pick another token in a near tie, but never an unlikely one.
    (row,) = run.generations
    logits = model.logits(row.prompt_token_ids + row.token_ids)[len(row.prompt_token_ids) - 1 : -1]
    assert all((each > each[token]).sum() < 4 for each, token in zip(logits, row.token_ids, strict=True))
