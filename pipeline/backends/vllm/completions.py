"""Generates and scores through vLLM's /v1/completions, in token ids."""

import json
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

from pipeline.backends.external import EngineOutput, cache_salt
from pipeline.backends.vllm.arguments import MAX_STOP_STRINGS
from pipeline.client import COMPLETIONS_ROUTE, CompletionResponse, OpenAIClient, ResponseChoice
from pipeline.spec.work import GenerateRequest, Generation, Likelihood, ScoreOutput, ScoreRequest
from pipeline.text import common_prefix_len

Body = dict[str, Any]

_ROUTE = f"/v1{COMPLETIONS_ROUTE}"
_TOKEN_ID_PREFIX = "token_id:"


def completion_body(request: GenerateRequest, end_ids: Collection[int]) -> Body:
    """Returns the body of a request. It states every field that a default of vLLM's could otherwise fill in."""
    generation = request.generation
    body: Body = {
        "prompt": request.token_ids,
        "max_tokens": generation.max_new_tokens,
        "return_token_ids": True,
        "cache_salt": cache_salt(request),
    }
    if generation.num_beams > 1:
        return body | _beam_fields(generation)

    body |= _sampling_fields(generation) | _stop_fields(request, end_ids)
    if request.grammar:
        body["structured_outputs"] = {"grammar": request.grammar}
    elif generation.json_schema:
        body["structured_outputs"] = {"json": json.loads(generation.json_schema)}
    if request.logprobs is not None:
        body["logprobs"] = request.logprobs
        body["return_tokens_as_token_ids"] = True  # or tokens that have the same text are merged
    if request.score_prompt:
        body["prompt_logprobs"] = request.logprobs or 0
    return body


def _beam_fields(generation: Generation) -> Body:
    """Returns the fields of a beam search, whose answer keeps its end token."""
    return {
        "use_beam_search": True,
        "n": generation.num_beams,
        "temperature": 0,
        "length_penalty": generation.length_penalty,
        "ignore_eos": generation.ignore_eos,
        "include_stop_str_in_output": True,
    }


def _sampling_fields(generation: Generation) -> Body:
    """Returns the fields that decide how each token is chosen."""
    return {
        "temperature": generation.temperature,
        "top_k": generation.top_k,
        "top_p": generation.top_p,
        "min_p": generation.min_p,
        "repetition_penalty": generation.repetition_penalty,
        "frequency_penalty": generation.frequency_penalty,
        "presence_penalty": generation.presence_penalty,
        "logit_bias": generation.logit_bias,
        # A seed costs vLLM a generator for each request, and a greedy one has no use for it.
        "seed": generation.seed if generation.temperature else None,
    }


def _stop_fields(request: GenerateRequest, end_ids: Collection[int]) -> Body:
    """Returns the fields that end an answer: the Plan's end tokens in place of vLLM's own, and the stop strings.

    The caller searches for stop strings too, so any that vLLM cannot take are left out.
    """
    rules = request.stop_rules
    fields: Body = {"ignore_eos": True, "stop_token_ids": sorted(end_ids), "min_tokens": rules.min_tokens}
    stops = request.generation.stop
    if 0 < len(stops) <= MAX_STOP_STRINGS and not rules.new_filter:
        fields["stop"] = stops
        fields["skip_special_tokens"] = request.generation.skip_special_tokens
    return fields


def generate(client: OpenAIClient, body: Body) -> Generator[EngineOutput, None, None]:
    """Yields all that has been generated so far, each time it grows. Closing the generator ends the request."""
    if body.get("use_beam_search") or "prompt_logprobs" in body:  # vLLM streams neither
        yield _complete(client, body)
        return

    token_ids: list[int] = []
    likelihoods: list[Likelihood] = []
    finish_reason = None
    with closing(client.stream(_ROUTE, body)) as chunks:
        for chunk in chunks:
            if not chunk.choices:  # the last chunk, which has the counts
                yield _final_output(token_ids, likelihoods, finish_reason, chunk)
                return
            token_ids += chunk.choice.token_ids or ()
            likelihoods += _answer_likelihoods(chunk.choice, body)
            finish_reason = chunk.choice.finish_reason
            if not finish_reason:
                yield EngineOutput(token_ids.copy(), finished=False, likelihoods=likelihoods.copy())
    yield EngineOutput(token_ids, finished=True)


def _complete(client: OpenAIClient, body: Body) -> EngineOutput:
    """Returns the whole output of a request that is not streamed. Of several beams, the first is the best."""
    response = client.complete(_ROUTE, body)
    choice = response.choice
    likelihoods = _prompt_likelihoods(choice, body) + _answer_likelihoods(choice, body)
    return _final_output(choice.token_ids or (), likelihoods, choice.finish_reason, response)


def _final_output(
    token_ids: Sequence[int], likelihoods: Sequence[Likelihood], finish_reason: str | None, response: CompletionResponse
) -> EngineOutput:
    """Returns a finished output, with the counts of cached and draft tokens that the response has."""
    details = response.usage.prompt_tokens_details if response.usage else None
    speculation = (response.metrics or {}).get("speculative_decoding") or {}
    return EngineOutput(
        token_ids,
        finished=True,
        likelihoods=likelihoods,
        stopped=finish_reason == "stop",
        cached_tokens=(details.cached_tokens or 0) if details else 0,
        num_draft_tokens=speculation.get("num_draft_tokens", 0),
        num_accepted_tokens=speculation.get("num_accepted_draft_tokens", 0),
    )


def _likelihood(token_id: int, logprobs: Mapping[int, float], num_top: int) -> Likelihood:
    """Returns a token's likelihood, from the logprobs that vLLM gives for its position: its own, and the top ones."""
    best_first = sorted(logprobs.items(), key=lambda entry: (-entry[1], entry[0]))
    return Likelihood(logprobs[token_id], tuple(best_first[:num_top]))


def _answer_likelihoods(choice: ResponseChoice, body: Body) -> list[Likelihood]:
    """Returns the likelihood of each generated token in the choice, or none if the request asked for none."""
    if not (choice.logprobs and choice.logprobs.top_logprobs):
        return []
    likelihoods = []
    for token_id, top in zip(choice.token_ids or (), choice.logprobs.top_logprobs, strict=True):
        logprobs = {int(token.removeprefix(_TOKEN_ID_PREFIX)): logprob for token, logprob in (top or {}).items()}
        likelihoods.append(_likelihood(token_id, logprobs, body["logprobs"]))
    return likelihoods


def _prompt_likelihoods(choice: ResponseChoice, body: Body) -> list[Likelihood]:
    """Returns the likelihood of each prompt token but the first, or none if the request asked for none."""
    if not choice.prompt_logprobs:
        return []
    likelihoods = []
    for token_id, position in zip(body["prompt"][1:], choice.prompt_logprobs[1:], strict=True):
        logprobs = {candidate: entry.logprob for candidate, entry in (position or {}).items()}
        likelihoods.append(_likelihood(token_id, logprobs, body["prompt_logprobs"]))
    return likelihoods


def score(client: OpenAIClient, request: ScoreRequest) -> ScoreOutput:
    """Returns the scores of the request's tokens from `request.start` on."""
    token_ids = request.token_ids
    num_top = max(1, request.top_logprobs)
    # A prompt must leave room for one more token. So the last is generated, as the only one allowed: vLLM takes its
    # logprob before that restriction.
    body = _greedy_body(token_ids[:-1], 1, num_top) | {"prompt_logprobs": num_top, "allowed_token_ids": token_ids[-1:]}
    likelihoods = list(_complete(client, body).likelihoods)  # entry p is for token p + 1
    if request.decode_from:
        _rescore_by_decoding(client, token_ids, request.decode_from, likelihoods, num_top)

    scored = tuple(likelihoods[request.start - 1 :])
    targets = token_ids[request.start :]
    return ScoreOutput(
        logprobs=tuple(likelihood.logprob for likelihood in scored),
        greedy=all(likelihood.top[0][0] == target for likelihood, target in zip(scored, targets, strict=True)),
        likelihoods=scored if request.top_logprobs else (),
    )


def _rescore_by_decoding(
    client: OpenAIClient, token_ids: Sequence[int], position: int, likelihoods: list[Likelihood], num_top: int
) -> None:
    """Replaces the likelihoods of the tokens from `position` on with those of decode steps, through the KV cache.

    vLLM cannot be fed an answer. So it decodes while it picks the text's own tokens, and restarts after one that it
    does not pick, which keeps its likelihood from the prefill.
    """
    while position < len(token_ids):
        expected = token_ids[position:]
        output = _complete(client, _greedy_body(token_ids[:position], len(expected), num_top))
        num_matching = common_prefix_len(output.token_ids, expected)
        likelihoods[position - 1 : position - 1 + num_matching] = output.likelihoods[:num_matching]
        position += num_matching + 1


def _greedy_body(prompt: Sequence[int], num_tokens: int, num_top: int) -> Body:
    """Returns the body of a request for greedy tokens with their logprobs, with no end token and no cached prefix."""
    request = GenerateRequest(tuple(prompt), Generation(num_tokens), logprobs=num_top, reuse_prefix=False)
    return completion_body(request, end_ids=())
