"""From a request to the sequences that answer it."""

from pipeline.models.tokenizer import Tokenizer
from pipeline.runtime.beams import BeamSearch
from pipeline.runtime.constraints import Constraint, grammar_of, vocabulary
from pipeline.runtime.ending import Ending
from pipeline.runtime.sequences import Sampling, Scoring, SequenceGroup
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.work import Request, ScoreRequest


def group_for(request: Request, engine: EngineSpec, tokenizer: Tokenizer | None) -> SequenceGroup:
    if isinstance(request, ScoreRequest):
        return Scoring(request)
    ending = Ending(request, engine.end_token_ids, tokenizer)
    if grammar := grammar_of(request):
        assert tokenizer, "the validator refuses a grammar without a tokenizer"
        tokens = vocabulary(tokenizer, engine.model.vocab_size)
        return Sampling(request, ending, Constraint(grammar, tokens, ending.end_ids))
    return (BeamSearch if request.generation.num_beams > 1 else Sampling)(request, ending)
