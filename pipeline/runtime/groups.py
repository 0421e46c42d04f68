"""From a request to the sequences that answer it."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from pipeline.models.tokenizer import Tokenizer
from pipeline.runtime.beams import BeamSearch
from pipeline.runtime.constraints import Constraint, grammar_of, vocabulary
from pipeline.runtime.ending import Ending
from pipeline.runtime.sequences import Sampling, Scoring, SequenceGroup
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.work import Request, ScoreRequest

_PATIENCE_S = 0.02  # most grammars take a millisecond, and so join the batch in the step that any request would
_COMPILER = ThreadPoolExecutor(1, "grammar")


@dataclass
class Queued:
    ticket: int
    request: Request
    _compiling: Future[SequenceGroup] | None = None

    def group(self, engine: EngineSpec, tokenizer: Tokenizer | None, *, idle: bool) -> SequenceGroup | None:
        """None while its grammar is compiled, which may take a second, and the batch has other work."""
        request = self.request
        if isinstance(request, ScoreRequest) or not (request.grammar or request.generation.json_schema):
            return group_for(request, engine, tokenizer)
        if not self._compiling:
            self._compiling = _COMPILER.submit(group_for, request, engine, tokenizer)
            wait([self._compiling], _PATIENCE_S)
        return self._compiling.result() if idle or self._compiling.done() else None


def group_for(request: Request, engine: EngineSpec, tokenizer: Tokenizer | None) -> SequenceGroup:
    if isinstance(request, ScoreRequest):
        return Scoring(request)
    ending = Ending(request, engine.end_token_ids, tokenizer)
    if grammar := grammar_of(request):
        assert tokenizer, "the validator refuses a grammar without a tokenizer"
        tokens = vocabulary(tokenizer, engine.model.vocab_size)
        return Sampling(request, ending, Constraint(grammar, tokens, ending.end_ids))
    return (BeamSearch if request.generation.num_beams > 1 else Sampling)(request, ending)
