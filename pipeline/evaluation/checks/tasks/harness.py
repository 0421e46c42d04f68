"""In lm-eval's own process: runs the tasks, and names their scores as metrics."""

import json
import math
from collections.abc import Callable, Sequence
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

_PASSED_ON = {"temperature", "top_k", "top_p", "repetition_penalty", "num_beams", "length_penalty"}
_PASSED_ON |= {"min_p", "frequency_penalty", "presence_penalty"}
_BOOTSTRAP_SAMPLES = 1000  # for the standard errors of metrics that are not means


class EngineModel(TemplateLM):  # type: ignore[misc]
    """The engine as the harness sees a model. It follows the harness's `hf` model, so that their scores compare."""

    def __init__(self, request: TaskRequest, ask: Callable[[Sequence[Request]], list[Any]]) -> None:
        super().__init__()
        self._request, self._ask_driver = request, ask
        self._tokenizer = tokenizer.from_files(request.tokenizer_files)
        self.max_length = request.tasks.window - 1  # the harness counts what is read, and the last token is not
        self.num_non_finite = 0

    @property
    def eot_token_id(self) -> int:
        if (token_id := self._named("eos_token", next(iter(self._request.engine.end_token_ids), None))) is None:
            raise Failed("the model declares no end token, which the harness needs. Set eos_token in its tokenizer.")
        return token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if (token_id := self._named("bos_token", None)) is None else token_id

    def _named(self, role: str, default: int | None) -> int | None:
        return self._tokenizer.special_ids().get(self._tokenizer.config.get(role, ""), default)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._tokenizer.config.get("bos_token") or "\0")
        return self._tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        asked = []
        for texts, context, continuation in requests:
            if not continuation:
                raise Failed(f"a task has an answer with no tokens, after {texts[0][-60:]!r}. Mend its target.")
            ids = (*(context or [self.prefix_token_id]), *continuation)
            asked.append(ScoreRequest(ids, start=len(ids) - len(continuation)))
        self._check_fit([len(request.token_ids) for request in asked])
        scores = [(sum(scored.logprobs), scored.greedy) for scored in self._ask(asked)]
        self.num_non_finite += sum(not math.isfinite(total) for total, _ in scores)
        return scores

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        owners, windows = [], []
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, context_len=1):
                owners.append(index)
                context, continuation = make_disjoint_window(window)
                windows.append((None, context, continuation))
        totals = [0.0] * len(requests)
        for index, (logprob, _greedy) in zip(owners, self._loglikelihood_tokens(windows), strict=True):
            totals[index] += logprob
        return totals

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        asked = []
        for index, (context, options) in enumerate(request.args for request in requests):
            # A task may ask the same thing several times, to get several samples.
            generation = self._generation(options, seed=(self._request.seed + index) % 2**63)
            asked.append(GenerateRequest(tuple(self.tok_encode(context)) or (self.prefix_token_id,), generation))
        self._check_fit([len(request.token_ids) + request.generation.max_new_tokens for request in asked])
        return [generated.text for generated in self._ask(asked)]

    def _generation(self, options: dict[str, Any], seed: int) -> Generation:
        options = {name: value for name, value in normalize_gen_kwargs(options).items() if value is not None}
        stop, new_tokens = [text for text in options.pop("until") if text], options.pop("max_gen_toks")
        if options.pop("do_sample") and not options.get("temperature"):
            options["temperature"] = 1.0
        if unknown := sorted(options.keys() - _PASSED_ON):
            raise Failed(f"a task generates with {', '.join(unknown)}, which the engine lacks. Remove that from it.")
        try:
            validator = Validator.for_engine(self._request.engine, self._tokenizer)
            return validator.generation(Generation(), **options, max_new_tokens=new_tokens, stop=stop, seed=seed)
        except Refused as refusal:
            raise Failed(
                f"a task generates with settings that the engine refuses. {' '.join(refusal.problems)}"
            ) from None

    def _check_fit(self, lengths: Sequence[int]) -> None:
        """The harness's own models cut the start off a long request, and so score another question."""
        window, positions = self._request.tasks.window, self._request.engine.model.max_positions
        too_long = [length for length in lengths if length > window]
        if not too_long:
            return
        longest = max(too_long)
        fix = f"Try evaluate.window={longest}"
        if longest > positions:
            fix = f"The model has only {positions:,} positions: lower evaluate.num_fewshot, or shorten the documents"
        raise Failed(
            f"{len(too_long):,} of {pluralize(len(lengths), 'task request')} do not fit in evaluate.window={window}. "
            f"The longest needs {longest:,} tokens, with its answer. {fix}."
        )

    def _ask(self, requests: Sequence[Request]) -> list[Any]:
        worst = max((max(request.token_ids) for request in requests), default=0)
        if worst >= (rows := self._request.engine.model.vocab_size):
            raise Failed(
                f"a task has the token {self._tokenizer.token(worst)} (id {worst:,}), but the model's embedding has "
                f"only {rows:,} rows. Give the model's own tokenizer as model.tokenizer."
            )
        return self._ask_driver(requests)


def evaluate(asked: TaskRequest, driver: Connection) -> TaskScores:
    def ask(requests: Sequence[Request]) -> Any:
        driver.send(requests)
        return driver.recv()

    model, tasks = EngineModel(asked, ask), asked.tasks
    results = simple_evaluate(
        model=model,
        tasks=list(tasks.names),
        limit=tasks.limit,
        num_fewshot=tasks.num_fewshot,
        task_manager=TaskManager(include_path=list(tasks.folders), include_defaults=tasks.packaged),
        bootstrap_iters=_BOOTSTRAP_SAMPLES,
        log_samples=False,
        torch_random_seed=None,  # which would import torch
    )
    kept = {part: results.get(part) for part in ("results", "versions", "n-shot", "n-samples", "higher_is_better")}
    asked.report.write_text(json.dumps({"format_version": 1} | kept, indent=2, default=str) + "\n")

    metrics: dict[str, float] = {}
    for task, row in results["results"].items():
        for key, value in row.items():
            metric, comma, kept_by = key.partition(",")  # as in "acc_stderr,none"
            if comma and isinstance(value, Real):
                plain = metric.removesuffix(STDERR_SUFFIX)
                name = f"{TASK_PREFIX}{task}.{plain}" + f".{kept_by}" * (kept_by != "none")
                metrics[name + metric.removeprefix(plain)] = float(value)
    return TaskScores(metrics, model.num_non_finite)
