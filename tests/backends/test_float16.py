"""A model that overflows float16 never computes in it on a GPU."""

import pytest

import pipeline
from tests.models.test_varied_families import configured


def planned(family, tmp_path, name, published, *words):
    folder = configured(family, tmp_path, name, dtype=published)
    return pipeline.plan([f"model={folder}", "model.weights=random", *words]).engine.checkpoint.dtype


@pytest.mark.parametrize(
    ("name", "published", "gpu", "expected"),
    [
        ("gemma3_text", "bfloat16", "t4", "float32"),
        ("glm4", "bfloat16", "t4", "float32"),
        ("gemma2", "float32", "l4", "bfloat16"),
        ("gemma3_text", "float16", "l4", "bfloat16"),
        ("llama", "bfloat16", "t4", "float16"),
        ("llama", "float32", "l4", "float16"),
    ],
)
def test_the_default(family, tmp_path, machine, name, published, gpu, expected):
    machine(gpu)
    assert planned(family, tmp_path, name, published) == expected


@pytest.mark.parametrize(
    ("published", "words", "fix"),
    [
        ("bfloat16", "hardware=l4 dtype=float16", {"dtype.compute": "bfloat16"}),
        ("bfloat16", "hardware=t4 backend.library=tensorrt dtype=bfloat16", {"dtype.compute": "float32"}),
        ("bfloat16", "hardware=t4 backend.library=rtx", {"backend.library": "tensorrt"}),
        ("float16", "hardware=l4 backend=trtllm_torch", {"backend": "tensorrt"}),
    ],
)
def test_a_refusal_has_a_fix_that_avoids_float16(family, tmp_path, published, words, fix):
    with pytest.raises(pipeline.Refused) as refusal:
        planned(family, tmp_path, "gemma3_text", published, *words.split())
    assert [list(problem.fixes) for problem in refusal.value.details] == [[fix]]
    overrides = [f"{key}={value}" for key, value in fix.items()]
    assert planned(family, tmp_path, "gemma3_text", published, *words.split(), *overrides) != "float16"
