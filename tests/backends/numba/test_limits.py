"""The kernels check no index, so nothing past a buffer's size may reach them."""

import numpy as np
import pytest

import pipeline
from tests import tiny
from tests.backends.numba.engines import built
from tests.backends.numba.steps import TOKENS, Chunk, assert_same_bits, make_step, open_executor, run_step

BLOCKS = np.arange(10)


def test_a_step_that_does_not_fit_is_rejected_and_changes_nothing(llama):
    limits = ["limits.max_seq_len=300", "limits.max_batch_size=2", "limits.kv_cache_tokens=320"]
    executor = open_executor(built(llama, *limits), threads=2)
    run_step(executor, [Chunk(TOKENS[:40], 0, BLOCKS)])
    next_token = Chunk([5], 40, BLOCKS)
    expected = run_step(executor, [next_token])

    fitting = make_step([Chunk([6, 7], 0, BLOCKS)])
    steps = {
        "token id": make_step([Chunk([tiny.VOCAB], 0, BLOCKS)]),
        "tokens": make_step([Chunk(TOKENS[: executor.max_step_tokens + 1], 0, BLOCKS)]),
        "sequences": make_step([Chunk([6], 0, BLOCKS)] * 3),
        "position": make_step([Chunk([6], 300, BLOCKS)]),
        "block": make_step([Chunk([6], 0, BLOCKS + executor.num_blocks)]),
        "negative block": make_step([Chunk([6], 0, BLOCKS - 1)]),
        "rows of logits": fitting._replace(logit_indices=np.zeros(executor.max_logit_rows + 1, np.int32)),
    }
    for name, step in steps.items():
        print(name)
        with pytest.raises((IndexError, ValueError)):
            executor.launch(step)
        assert_same_bits(run_step(executor, [next_token]), expected)


@pytest.mark.long
@pytest.mark.parametrize("max_seq_len", [2, 33, 129])
def test_many_beams_fill_the_engine_to_its_last_position(family, max_seq_len):
    """There are more sequences than a chunk of prefill has tokens."""
    model = family("mixtral")
    limits = [f"limits.max_seq_len={max_seq_len}", "limits.max_batch_size=90", "limits.max_beam_width=3"]
    settings = {"max_new_tokens": min(4, max_seq_len - 1), "num_beams": 3}
    prompts = [TOKENS[start : start + max_seq_len - settings["max_new_tokens"]] for start in range(95)]
    words = ["backend=numba", "evaluate=none", "launch.threads=3", "generation.max_new_tokens=1"]
    with pipeline.load([model.override, *words, *limits]) as engine:
        rows = engine.generate(prompts, **settings)
        for token_id in (-1, tiny.VOCAB):
            with pytest.raises(pipeline.Refused):
                engine.generate([[token_id]], **settings)
    for row in rows[::31]:
        assert row.token_ids == model.generate(row.prompt_token_ids, **settings)


@pytest.mark.long
@pytest.mark.parametrize("method", ["self", "draft"])
def test_drafts_run_up_to_the_last_position(llama, tmp_path, method):
    """The separate draft model has fewer positions than the answers reach."""
    words = ["backend=numba", f"speculate={method}", "speculate.max_guesses=63", "limits.max_seq_len=161"]
    if method == "draft":
        draft = tiny.native(tmp_path / "draft", "llama", num_hidden_layers=1, max_position_embeddings=130)
        words.append(f"speculate.model={draft.path}")
    with pipeline.load([llama.override, *words, "launch.threads=2"]) as engine:
        rows = engine.generate([TOKENS[:121], TOKENS[:11] * 11], max_new_tokens=40)
    for row in rows:
        assert row.token_ids == llama.generate(row.prompt_token_ids, 40)
