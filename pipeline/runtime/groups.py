"""From a request to the sequences that answer it."""

from pipeline.models.tokenizer import Tokenizer
from pipeline.runtime.beams import BeamSearch
from pipeline.runtime.constraints import GrammarMatcher, llguidance_tokenizer, request_grammar
from pipeline.runtime.edits import LogitEditor
from pipeline.runtime.sequences import Sampling, Scoring, SequenceGroup
from pipeline.runtime.stop_checker import StopChecker
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.work import Request, ScoreRequest


def create_sequence_group(request: Request, engine: EngineSpec, tokenizer: Tokenizer | None) -> SequenceGroup:
    if isinstance(request, ScoreRequest):
        return Scoring(request)
    ending = StopChecker(request, engine.end_token_ids, tokenizer)
    vocab_size = engine.model.vocab_size
    constraint = None
    if grammar := request_grammar(request):
        assert tokenizer, "the validator refuses a grammar without a tokenizer"
        constraint = GrammarMatcher(grammar, llguidance_tokenizer(tokenizer, vocab_size), ending.end_ids)
    elif request.generation.num_beams > 1:
        return BeamSearch(request, ending)
    early_ids = [token for token in ending.early_ids if token < vocab_size]
    return Sampling(request, ending, LogitEditor(request, early_ids, constraint))
