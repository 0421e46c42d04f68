"""Beam search over a toy model, against transformers' own and against trying every sequence."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from pipeline.spec.work import GenerateRequest, Generation
from tests.properties import seeded
from tests.runtime.toy import Engine, Model


def prompts(vocab):
    return st.lists(st.integers(0, vocab - 1), min_size=1, max_size=4).map(tuple)


def searched(model, prompt, generation):
    return Engine(model, beams=generation.num_beams).answer(GenerateRequest(prompt, generation))


@seeded(150)
@given(
    model=st.builds(Model, vocab=st.integers(12, 14), end_ids=st.sampled_from([(0,), (0, 1), (0, 1, 2)])),
    prompt=prompts(12),
    generation=st.builds(
        Generation,
        max_new_tokens=st.sampled_from([1, 3, 8, 12]),
        num_beams=st.integers(2, 3),
        length_penalty=st.sampled_from([1.0, 0.0, -1.0, 0.5, 2.0]),
        repetition_penalty=st.sampled_from([1.0, 1.0, 0.7, 1.8]),
        ignore_eos=st.sampled_from([False, False, False, True]),
    ),
)
def test_beam_search_gives_transformers_tokens(model, prompt, generation):
    answer = searched(model, prompt, generation)
    assert answer.token_ids == model.generate(prompt, generation)
    ended = answer.token_ids[-1] in model.end_ids and not generation.ignore_eos
    assert answer.finish_reason == ("stop" if ended else "length")


@seeded(40)
@given(prompt=prompts(3), most=st.integers(1, 4), length_penalty=st.sampled_from([0.0, 1.0, 2.0, -1.0]))
def test_a_beam_wide_enough_for_every_sequence_finds_the_best(prompt, most, length_penalty):
    model = Model(vocab=3)

    def score(tokens):
        total = sum(model.logprobs(prompt + tokens[:at])[token] for at, token in enumerate(tokens))
        return total / len(tokens) ** length_penalty

    every = (tokens for length in range(1, most + 1) for tokens in itertools.product(range(3), repeat=length))
    whole = [tokens for tokens in every if 0 not in tokens[:-1] and (tokens[-1] == 0 or len(tokens) == most)]
    generation = Generation(max_new_tokens=most, num_beams=3**most, length_penalty=length_penalty)
    assert searched(model, prompt, generation).token_ids == max(whole, key=score)
