"""Runs in lm-eval's own process: evaluates the tasks on the engine, and names their scores as metrics."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from numbers import Real
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from pipeline.errors import Failed, Refused
from pipeline.evaluation.checks.tasks import TASK_PREFIX, TaskRequest, TaskScores
from pipeline.evaluation.metrics import STDERR_SUFFIX
from pipeline.models import tokenizer
from pipeline.requests.validator import Validator
from pipeline.spec.work import GenerateRequest, Generation, Request, ScoreRequest
from pipeline.text import pluralize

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
_BOOTSTRAP_SAMPLES = 1000  # for the standard errors of metrics that are not means
_REPORT_FIELDS = ("results", "versions", "n-shot", "n-samples", "higher_is_better")


class EngineModel(TemplateLM):  # type: ignore[misc]
    """The engine as an lm-eval model. It behaves as lm-eval's `hf` model does, so that their scores compare."""

    def __init__(self, request: TaskRequest, send_to_driver: Callable[[Sequence[Request]], list[Any]]) -> None:
        super().__init__()
        self._request = request
        self._send_to_driver = send_to_driver
        self._tokenizer = tokenizer.from_files(request.tokenizer_files)
        self.max_length = request.tasks.window - 1  # lm-eval counts input tokens, and a window's last is not one
        self.num_non_finite = 0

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

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """Returns a text's token ids. By default, special tokens are added unless the text begins with BOS."""
        if add_special_tokens is None:
            bos = self._tokenizer.config.get("bos_token") or "\0"
            add_special_tokens = not string.startswith(bos)
        return self._tokenizer.encode(string, add_special_tokens=add_special_tokens)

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

        self._check_lengths([len(request.token_ids) for request in score_requests])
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
        """Returns the text that the engine generates for each request."""
        generate_requests = []
        for index, request in enumerate(requests):
            context, generation_kwargs = request.args
            seed = (self._request.seed + index) % 2**63  # a task may repeat a request, to get several samples
            generation = self._make_generation(generation_kwargs, seed)
            token_ids = self.tok_encode(context) or [self.prefix_token_id]
            generate_requests.append(GenerateRequest(tuple(token_ids), generation))

        self._check_lengths([len(each.token_ids) + each.generation.max_new_tokens for each in generate_requests])
        return [output.text for output in self._run_on_engine(generate_requests)]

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
            validator = Validator.for_engine(self._request.engine, self._tokenizer)
            return validator.validate_generation(
                Generation(), **options, max_new_tokens=max_new_tokens, stop=stop, seed=seed
            )
        except Refused as refusal:
            problems = " ".join(refusal.problems)
            raise Failed(f"a task generates with settings that the engine refuses. {problems}") from None

    def _check_lengths(self, lengths: Sequence[int]) -> None:
        """Raises Failed if a request is longer than the window.

        lm-eval's own models cut the start off such a request, and so score another question.
        """
        window = self._request.tasks.window
        too_long = [length for length in lengths if length > window]
        if not too_long:
            return

        longest = max(too_long)
        max_positions = self._request.engine.model.max_positions
        if longest > max_positions:
            fix = (
                f"The model has only {max_positions:,} positions: lower evaluate.num_fewshot, or shorten the documents"
            )
        else:
            fix = f"Try evaluate.window={longest}"
        raise Failed(
            f"{len(too_long):,} of {pluralize(len(lengths), 'task request')} do not fit in evaluate.window={window}. "
            f"The longest needs {longest:,} tokens, with its answer. {fix}."
        )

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


def evaluate(request: TaskRequest, driver: Connection) -> TaskScores:
    """Runs the tasks, writes lm-eval's own results to the report file, and returns the scores."""

    def send_to_driver(requests: Sequence[Request]) -> Any:
        driver.send(requests)
        return driver.recv()

    model = EngineModel(request, send_to_driver)
    tasks = request.tasks
    results = simple_evaluate(
        model=model,
        tasks=list(tasks.names),
        limit=tasks.limit,
        num_fewshot=tasks.num_fewshot,
        task_manager=TaskManager(include_path=list(tasks.folders), include_defaults=tasks.packaged),
        bootstrap_iters=_BOOTSTRAP_SAMPLES,
        log_samples=False,
        torch_random_seed=None,  # a seed would import torch
    )
    report = {"format_version": 1} | {name: results.get(name) for name in _REPORT_FIELDS}
    request.report_file.write_text(json.dumps(report, indent=2, default=str) + "\n")
    return TaskScores(_scores_as_metrics(results["results"]), model.num_non_finite)


def _scores_as_metrics(scores_by_task: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    """Returns lm-eval's scores under our names. "acc_stderr,strict" becomes "task.TASK.acc.strict_stderr"."""
    metrics = {}
    for task, scores in scores_by_task.items():
        for key, value in scores.items():
            score, comma, filter_name = key.partition(",")
            if not comma or not isinstance(value, Real):
                continue
            name = f"{TASK_PREFIX}{task}.{score.removesuffix(STDERR_SUFFIX)}"
            if filter_name != "none":
                name += f".{filter_name}"
            if score.endswith(STDERR_SUFFIX):
                name += STDERR_SUFFIX
            metrics[name] = float(value)
    return metrics
