"""The reference on a GPU, against transformers on the CPU."""

from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from pipeline.evaluation.reference import ReferenceQuery, ScoringWindow
from tests import tiny
from tests.evaluation.test_layers import IDS, LOGITS, outputs, request_for
from tests.models.test_adapters import adapt

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and PyTorch for CUDA"),
]


def whole_and_by_layer(request):
    on_gpu = replace(request, device="cuda:0")
    return outputs(replace(on_gpu, num_layers=0)), outputs(on_gpu)


@pytest.mark.parametrize("name", tiny.EVERY_FAMILY)
def test_every_family_gives_the_cpus_logits(family, name):
    """TF32 would be a hundred times further off."""
    model = family(name)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for (logits,) in whole_and_by_layer(
        request_for(model, {"logits.npy": LOGITS}, "hardware=cpu", "backend=onnxruntime")
    ):
        np.testing.assert_allclose(logits, model.logits(IDS), atol=3e-4)
    assert torch.cuda.max_memory_allocated() > before


def test_an_adapter_rounded_weights_and_a_text_give_the_cpus_figures(llama):
    adapted = adapt(llama, Path("adapter").absolute(), target_modules=["q_proj"], modules_to_save=["lm_head"])
    text = ReferenceQuery(LOGITS.token_ids, [ScoringWindow(0, 1, 20), ScoringWindow(10, 20, 40)], keep_logits=False)
    questions = {"plain.npy": LOGITS, "text.npy": text}
    requests = [
        request_for(llama, questions, "hardware=cpu", "backend=onnxruntime", f"model.adapter={adapted.path}"),
        request_for(
            llama, {"rounded.npy": replace(LOGITS, rounded=True)}, "hardware=cpu", "backend=onnxruntime", "dtype=int4"
        ),
    ]
    for request in requests:
        expected = outputs(replace(request, num_layers=0))
        for found in whole_and_by_layer(request):
            for ours, theirs in zip(found, expected, strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-3)
