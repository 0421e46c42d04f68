"""Checks what a plain client, one that sends no settings, gets: the system prompt, sampling, penalties and length cap.

The endpoint is compared with itself. It must answer a plain request as it answers one with the run's settings.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations, product

from msgspec.structs import replace

from pipeline.client import CompletionResponse, RequestRejected
from pipeline.config.schema import PromptSettings
from pipeline.spec.probes import SHORTEST_PROMPT
from pipeline.spec.record import Completion
from pipeline.spec.work import Generation
from pipeline.stages.identity import decoding_defaults
from pipeline.text import common_prefix_len, pluralize, shorten
from pipeline.verify.engine import describe_differences
from pipeline.verify.findings import Finding
from pipeline.verify.model_client import BodyFields, ModelClient, prompt_fields
from pipeline.verify.recorded_run import RecordedRun

DEFAULTS_CHECK = "defaults"
_LENGTH_CHECK = "length"

# Sampling shows in an open-ended answer, and a penalty shows in an answer that repeats itself.
_PROMPTS = ("Write a poem about the sea.", "Go on with this list: one apple, one pear, one apple, one pear,")
_ANSWER_TOKENS = 32
_MAX_ATTEMPTS = 5
_MIN_CAP_TOKENS = 256  # the answer length up to which a cap is looked for, unless the run has a longer answer
_QUOTED_CHARS = 60


def check_defaults(client: ModelClient, recorded: RecordedRun) -> Iterator[Finding]:
    """Yields a finding on the endpoint's default settings, and another on its length cap.

    If the endpoint refuses the run's settings, yields only one finding, which is skipped.
    """
    generation = recorded.expected_defaults
    try:
        tests = _prepare_tests(client, recorded)
    except RequestRejected as rejection:
        reason = client.explain_rejection(rejection, generation)
        yield Finding(DEFAULTS_CHECK, "skipped", f"The endpoint refuses the run's settings: {reason}.")
        return

    yield _check_default_settings(client, generation, tests)

    longest_answer = max((len(row.token_ids) for row in recorded.rows), default=0)
    num_tokens = min(generation.max_new_tokens, max(_MIN_CAP_TOKENS, longest_answer), tests[0].max_answer_tokens)
    num_beams = recorded.probes[0].generation.num_beams if recorded.probes else generation.num_beams
    long_generation = Generation(num_tokens, num_beams, ignore_eos=client.is_known_server)
    yield _check_length_cap(client, tests[0].plain_prompt, long_generation)


class _PlainClientTest:
    """Sends one prompt both as a plain client would and with the run's settings, and compares the responses."""

    def __init__(self, client: ModelClient, recorded: RecordedRun, text: str) -> None:
        """Sends the prompt once. Raises RequestRejected if the endpoint does not take it with the run's settings."""
        self._client = client
        self._generation = recorded.expected_defaults

        row = Completion(index=0, prompt=text, prompt_token_ids=(), token_ids=(), text="", finish_reason="length")
        is_chat = recorded.plan.workload.chat
        self.plain_prompt = prompt_fields(row, PromptSettings() if is_chat else None)
        self._explicit_prompt = prompt_fields(row, recorded.config.settings.prompts if is_chat else None)
        self._first_response = self._send_explicit(1)

        max_seq_len = recorded.plan.engine.limits.max_seq_len
        if client.card.max_model_len:
            max_seq_len = min(max_seq_len, client.card.max_model_len)
        prompt_len = self._first_response.prompt_len or max_seq_len // 2
        self.max_answer_tokens = max(1, max_seq_len - prompt_len)

    def find_difference(self) -> Finding | None:
        """Returns None if a plain client gets the same prompt and answer as with the run's settings.

        Otherwise returns a finding, which is skipped if the endpoint does not repeat its own answers.
        """
        try:
            return self._compare_prompts() or self._compare_answers()
        except RequestRejected as rejection:
            return _other_defaults(f"The endpoint refuses a plain client: {rejection}.")

    def _compare_prompts(self) -> Finding | None:
        """Returns a finding if the plain request's prompt has other tokens, and otherwise None."""
        plain = self._send_plain(1)
        explicit = self._first_response
        if plain.prompt_ids == explicit.prompt_ids and plain.prompt_len == explicit.prompt_len:
            return None
        return _other_defaults(
            "A plain client's prompt is not the one that the run's system prompt and template_args give: "
            f"{plain.prompt_len} tokens against {explicit.prompt_len}."
        )

    def _compare_answers(self) -> Finding | None:
        """Returns None if some plain answer equals some explicit one, and otherwise a finding.

        Each is asked for several times, since rounding varies from one request to the next.
        """
        num_tokens = min(_ANSWER_TOKENS, self.max_answer_tokens)
        plain = []
        explicit = []
        for _ in range(_MAX_ATTEMPTS):
            plain.append(self._send_plain(num_tokens))
            explicit.append(self._send_explicit(num_tokens))
            if any(_answer_items(first) == _answer_items(second) for first, second in product(plain, explicit)):
                return None

        # The defaults are to blame only if the explicit answers agree with each other for longer than with any other.
        shared_among_explicit = min(_shared_prefix_len(*pair) for pair in combinations(explicit, 2))
        shared_with_plain = max(_shared_prefix_len(*pair) for pair in product(plain, explicit))
        if shared_with_plain >= shared_among_explicit:
            return Finding(DEFAULTS_CHECK, "skipped", "The endpoint does not repeat its own answer, even with a seed.")

        got, expected = _excerpts_at_divergence(plain[0], explicit[0])
        return _other_defaults(f"A plain client gets {got!r} where the run's generation settings give {expected!r}.")

    def _send_plain(self, max_tokens: int) -> CompletionResponse:
        """Returns the response to the prompt under the server's own settings."""
        return self._client.generate_with_defaults(self.plain_prompt, max_tokens, self._generation.seed)

    def _send_explicit(self, max_tokens: int) -> CompletionResponse:
        """Returns the response to the prompt with the run's settings stated in the request."""
        return self._client.generate(self._explicit_prompt, replace(self._generation, max_new_tokens=max_tokens))


def _prepare_tests(client: ModelClient, recorded: RecordedRun) -> list[_PlainClientTest]:
    """Returns a test for each of `_PROMPTS` or, if the endpoint refuses one, a single test with the shortest prompt.

    Raises RequestRejected if the endpoint refuses even that.
    """
    try:
        return [_PlainClientTest(client, recorded, text) for text in _PROMPTS]
    except RequestRejected:  # the prompts are too long for a small engine
        return [_PlainClientTest(client, recorded, SHORTEST_PROMPT)]


def _check_default_settings(client: ModelClient, generation: Generation, tests: Sequence[_PlainClientTest]) -> Finding:
    """Returns the first finding that differs or is skipped, or else an `ok` finding on the endpoint's defaults."""
    # Our server lists its defaults, which shows even a stop string that no test prompt would reach.
    listed_defaults = client.card.defaults
    if client.is_our_server and isinstance(listed_defaults, dict):
        differences = describe_differences(decoding_defaults(generation), listed_defaults)
        if differences:
            return _other_defaults("; ".join(differences.values()))

    for test in tests:
        finding = test.find_difference()
        if finding:
            return finding
    return Finding(DEFAULTS_CHECK, "ok", "a client that states nothing gets the run's settings")


def _other_defaults(text: str) -> Finding:
    """Returns a failing finding whose cause is that the endpoint has other defaults."""
    return Finding(DEFAULTS_CHECK, "differs", text, "other defaults")


def _answer_items(response: CompletionResponse) -> Sequence[object]:
    """Returns the answer as one list to compare: its token ids if it has any, its characters, and an end marker."""
    return [*(response.choice.token_ids or ()), *response.reasoning, *response.text, None]


def _shared_prefix_len(first: CompletionResponse, second: CompletionResponse) -> int:
    """Returns how many of their `_answer_items` two answers share before they diverge."""
    return common_prefix_len(_answer_items(first), _answer_items(second))


def _excerpts_at_divergence(first: CompletionResponse, second: CompletionResponse) -> list[str]:
    """Returns a short excerpt of each answer, starting a little before they diverge."""
    texts = [response.reasoning + response.text for response in (first, second)]
    start = max(0, common_prefix_len(*texts) - _QUOTED_CHARS // 3)
    return [shorten(text[start:], _QUOTED_CHARS) for text in texts]


def _check_length_cap(client: ModelClient, prompt: BodyFields, generation: Generation) -> Finding:
    """Returns the finding on whether an answer without `max_tokens` can reach `generation.max_new_tokens`."""
    expected = generation.max_new_tokens
    try:
        num_tokens, finish_reason = client.measure_uncapped_answer(prompt, generation)
    except RequestRejected:
        num_tokens = None
    if num_tokens is None:
        text = "The endpoint does not count the tokens of an answer without max_tokens."
        return Finding(_LENGTH_CHECK, "skipped", text)

    if num_tokens >= expected:
        return Finding(_LENGTH_CHECK, "ok", f"an answer without max_tokens can have {pluralize(expected, 'token')}")
    length = pluralize(num_tokens, "token")
    if finish_reason == "stop":
        return Finding(_LENGTH_CHECK, "skipped", f"The answer ended after {length}, so a cap would not show.")
    text = f"An answer without max_tokens is cut at {length}, and the run allowed {expected:,} or more."
    return Finding(_LENGTH_CHECK, "differs", text, "another limit")
