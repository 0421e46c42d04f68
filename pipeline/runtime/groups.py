"""Chooses the kind of sequence group that answers a request."""

from pipeline.models.tokenizer import Tokenizer
from pipeline.runtime.beams import BeamSearchGroup
from pipeline.runtime.constraints import GrammarMatcher, llguidance_tokenizer, request_grammar
from pipeline.runtime.edits import LogitEditor
from pipeline.runtime.sequences import SamplingGroup, ScoringGroup, SequenceGroup
from pipeline.runtime.stop_checker import StopChecker
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.work import Request, ScoreRequest


def create_sequence_group(request: Request, engine: EngineSpec, tokenizer: Tokenizer | None) -> SequenceGroup:
    """Returns a new scoring, beam search or sampling group for a request. Compiles its grammar, if it has one."""
    if isinstance(request, ScoreRequest):
        return ScoringGroup(request)

    stop_checker = StopChecker(request, engine.end_token_ids, tokenizer)
    vocab_size = engine.model.vocab_size
    grammar = request_grammar(request)
    matcher = None
    if grammar:
        assert tokenizer, "the validator refuses a grammar without a tokenizer"
        matcher = GrammarMatcher(grammar, llguidance_tokenizer(tokenizer, vocab_size), stop_checker.end_ids)
    elif request.generation.num_beams > 1:
        return BeamSearchGroup(request, stop_checker)

    banned_ids = [token for token in stop_checker.min_tokens_banned_ids if token < vocab_size]
    return SamplingGroup(request, stop_checker, LogitEditor(request, banned_ids, matcher))
