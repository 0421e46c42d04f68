"""The engine as a model of lm-eval's. It lives in lm-eval's process, and sends its requests to the driver."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from msgspec.structs import replace

from pipeline.errors import Failed, Refused
from pipeline.evaluation.checks.tasks import TaskRequest
from pipeline.evaluation.checks.tasks.members import GENERATE, ROLLING
from pipeline.evaluation.checks.tasks.samples import AnswerDetails
from pipeline.models import tokenizer
from pipeline.requests.dates import with_fixed_date
from pipeline.requests.template_checks import ChatChecker
from pipeline.requests.tools.assistant import Assistant, AssistantTurn
from pipeline.requests.tools.events import join_events
from pipeline.requests.tools.formats import OutputFormat
from pipeline.requests.validator import Validator
from pipeline.spec.work import GenerateRequest, Generation, Message, Request, ScoreRequest

# The generation_kwargs of a task that mean the same in our generation settings.
_SUPPORTED_GENERATION_KWARGS = {
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "num_beams",
    "length_penalty",
}


class _ChatPrompt(str):
    """A prompt that went through the chat template. lm-eval passes prompts around as strings."""

    continues_message = False  # the prompt ends with a task's `gen_prefix`
    token_ids: list[int] | None = None  # set only if encoding the text would give other tokens than the chat's


class EngineModel(TemplateLM):  # type: ignore[misc]
    """The engine as an lm-eval model. It behaves as lm-eval's `hf` model does, so that their scores compare."""

    def __init__(self, request: TaskRequest, send_to_driver: Callable[[Sequence[Request]], list[Any]]) -> None:
        super().__init__()
        self._request = request
        self._send_to_driver = send_to_driver
        self._tokenizer = tokenizer.from_files(request.tokenizer_files)
        if request.prompts.date:
            self._tokenizer = with_fixed_date(self._tokenizer, request.prompts.date)
        self._chat_checker = ChatChecker(self._tokenizer)
        self._validator = Validator.for_engine(request.engine, self._tokenizer)
        self.max_length = request.tasks.window - 1  # lm-eval counts input tokens, and a window's last is not one
        self.num_non_finite = 0
        self.num_cut_in_reasoning = 0  # the answers whose tokens were all spent on reasoning
        self.answer_details: dict[tuple[str, int], list[AnswerDetails]] = defaultdict(list)

    @property
    def eot_token_id(self) -> int:
        """Returns the tokenizer's EOS token, or else the engine's first end token."""
        token_id = self._special_token_id("eos_token")
        if token_id is not None:
            return token_id
        if not self._request.engine.end_token_ids:
            raise Failed("the model declares no end token, which lm-eval needs. Set eos_token in its tokenizer.")
        return self._request.engine.end_token_ids[0]

    @property
    def prefix_token_id(self) -> int:
        """Returns the token that stands for an empty context: BOS, or else the end token."""
        token_id = self._special_token_id("bos_token")
        return self.eot_token_id if token_id is None else token_id

    def apply_chat_template(self, chat_history: Sequence[Mapping[str, str]], add_generation_prompt: bool = True) -> str:
        """Returns a chat as the run's server would format it. Raises Refused if the template rejects the chat."""
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        template_args = (self._request.prompts.template_args or {}) | ending
        chat = tuple(Message(message["role"], message["content"]) for message in chat_history)
        chat = self._chat_checker.arrange(chat, template_args)

        prompt = _ChatPrompt(self._tokenizer.chat_text(chat, template_args))
        token_ids = self._tokenizer.encode_chat(chat, template_args)
        # They differ where the chat format is built into the tokenizer, or a document spells a control token.
        if token_ids != self._tokenizer.encode(prompt, add_special_tokens=False):
            prompt = _ChatPrompt(self._tokenizer.decode(token_ids, skip_special=False))
            prompt.token_ids = token_ids
        prompt.continues_message = not add_generation_prompt
        return prompt

    def required_window(self, request: Any) -> int:
        """Returns the tokens of a request with its answer, or 0 for a rolling one, which any window can score."""
        if request.request_type == ROLLING:
            return 0
        if request.request_type == GENERATE:
            context, generation_kwargs = request.args
            max_new_tokens: int = normalize_gen_kwargs(generation_kwargs)["max_gen_toks"]
            return len(self._encode_prompt(context)) + max_new_tokens

        context, continuation = request.args
        if not context:
            return 1 + len(self.tok_encode(continuation, add_special_tokens=False))
        context_ids, continuation_ids = self._encode_pair(context, continuation)
        return max(len(context_ids), 1) + len(continuation_ids)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """Returns a text's token ids. By default, special tokens are added unless the text begins with BOS."""
        if add_special_tokens is None:
            bos = self._tokenizer.config.get("bos_token") or "\0"
            add_special_tokens = not string.startswith(bos)
        return self._tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def _encode_prompt(self, prompt: str) -> list[int]:
        """Returns the token ids from which to generate."""
        if isinstance(prompt, _ChatPrompt) and prompt.token_ids:
            return prompt.token_ids
        return self.tok_encode(prompt) or [self.prefix_token_id]

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Returns the token ids of a context, and those of the continuation that is scored after it."""
        if isinstance(context, _ChatPrompt) and context.token_ids:
            return context.token_ids, self.tok_encode(continuation, add_special_tokens=False)
        context_ids, continuation_ids = super()._encode_pair(context, continuation)
        return context_ids, continuation_ids

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        """Returns each continuation's log probability, and whether greedy decoding would give the continuation."""
        score_requests = []
        for texts, context, continuation in requests:
            if not continuation:
                raise Failed(f"a task has an answer with no tokens, after {texts[0][-60:]!r}. Fix the task's target.")
            context_ids = context or [self.prefix_token_id]
            score_requests.append(ScoreRequest((*context_ids, *continuation), start=len(context_ids)))

        scores = [(sum(output.logprobs), output.greedy) for output in self._run_on_engine(score_requests)]
        self.num_non_finite += sum(not math.isfinite(logprob) for logprob, _ in scores)
        return scores

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        """Returns each text's log probability. A long text is scored in several windows."""
        windows = []
        request_indices = []  # for each window
        for index, request in enumerate(requests):
            token_ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(token_ids, self.prefix_token_id, self.max_length, context_len=1):
                context, continuation = make_disjoint_window(window)
                windows.append((None, context, continuation))
                request_indices.append(index)

        totals = [0.0] * len(requests)
        for index, (logprob, _greedy) in zip(request_indices, self._loglikelihood_tokens(windows), strict=True):
            totals[index] += logprob
        return totals

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        """Returns the text that the engine generates for each request. A chat's answer is without its reasoning."""
        turns = []
        for index, request in enumerate(requests):
            context, generation_kwargs = request.args
            seed = (self._request.seed + index) % 2**63  # a task may repeat a request, to get several samples
            turns.append(self._prepare_turn(context, self._make_generation(generation_kwargs, seed)))

        outputs = self._run_on_engine([turn.request for turn in turns])
        answers = []
        for request, turn, output in zip(requests, turns, outputs, strict=True):
            parsed = join_events(turn.new_parser().read(output.text, output.finish_reason))
            answers.append(parsed.content)
            details = AnswerDetails(output.finish_reason, parsed.reasoning)
            self.answer_details[request.task_name, request.doc_id].append(details)
            if parsed.reasoning and not parsed.content and output.finish_reason == "length":
                self.num_cut_in_reasoning += 1
        return answers

    @cached_property
    def _assistant(self) -> Assistant:
        return Assistant(self._validator, self._request.prompts.template_args)

    def _prepare_turn(self, prompt: str, generation: Generation) -> AssistantTurn:
        """Returns the engine's request for a prompt, with the format of its output. Only a chat's has reasoning."""
        request = GenerateRequest(tuple(self._encode_prompt(prompt)), generation)
        if not isinstance(prompt, _ChatPrompt):
            return AssistantTurn(request, OutputFormat())

        request = replace(request, continues_text=prompt.continues_message)
        turn = self._assistant.prepare_turn(request, self._assistant.offer())
        # lm-eval's own models decode an answer alone, even after a `gen_prefix`.
        return turn._replace(request=replace(turn.request, continues_text=False))

    def _special_token_id(self, role: str) -> int | None:
        """Returns the id of the token that the tokenizer's config gives a role such as "bos_token", or None."""
        token = self._tokenizer.config.get(role, "")
        return self._tokenizer.special_ids().get(token)

    def _make_generation(self, generation_kwargs: dict[str, Any], seed: int) -> Generation:
        """Returns a task's generation_kwargs as our settings. Raises Failed if the engine cannot follow them."""
        options = {name: value for name, value in normalize_gen_kwargs(generation_kwargs).items() if value is not None}
        stop = [text for text in options.pop("until") if text]
        max_new_tokens = options.pop("max_gen_toks")
        if options.pop("do_sample") and not options.get("temperature"):
            options["temperature"] = 1.0

        unsupported = ", ".join(sorted(options.keys() - _SUPPORTED_GENERATION_KWARGS))
        if unsupported:
            raise Failed(f"a task generates with {unsupported}, which the engine lacks. Remove that from the task.")
        try:
            return self._validator.validate_generation(
                Generation(), **options, max_new_tokens=max_new_tokens, stop=stop, seed=seed
            )
        except Refused as refusal:
            problems = " ".join(refusal.problems)
            raise Failed(f"a task generates with settings that the engine refuses. {problems}") from None

    def _run_on_engine(self, requests: Sequence[Request]) -> list[Any]:
        """Returns the engine's output for each request. Raises Failed if a token is outside the model's vocabulary."""
        max_id = max((max(request.token_ids) for request in requests), default=0)
        vocab_size = self._request.engine.model.vocab_size
        if max_id >= vocab_size:
            raise Failed(
                f"a task has the token {self._tokenizer.token(max_id)} (id {max_id:,}), but the model's embedding has "
                f"only {vocab_size:,} rows. Give the model's own tokenizer as model.tokenizer."
            )
        return self._send_to_driver(requests)
