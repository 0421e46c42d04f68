"""The limits that requests are held to, and what to say of one that exceeds them."""

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from pipeline.config import Config
from pipeline.errors import Fix, Problem, Rebuild, Refused
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.model import ModelSpec

_MOST_BEFORE_TRUNCATION = 2**18  # tokens


@dataclass(frozen=True)
class FixedLimits:
    """Those that the user stated, or that an engine was built with. None is `auto`, and follows the work."""

    model: ModelSpec
    max_batch_size: int | None
    max_input_len: int | None
    max_seq_len: int | None
    max_beam_width: int | None
    config: Config | None = None  # None for a built engine, whose limits no override can raise
    foreign: bool = False  # built by hand with TensorRT-LLM, so its user knows that tool's flags and errors

    @staticmethod
    def stated(config: Config, model: ModelSpec) -> "FixedLimits":
        given = msgspec.structs.astuple(config.settings.limits)
        numbers = [model.max_positions if value == "max" else None if value == "auto" else value for value in given]
        return FixedLimits(model, numbers[0], numbers[1], numbers[2], numbers[3], config)

    @staticmethod
    def from_engine(engine: EngineSpec, *, foreign: bool = False) -> "FixedLimits":
        limits = engine.limits
        fixed = (limits.max_batch_size, limits.max_input_len, limits.max_seq_len, limits.max_beam_width)
        return FixedLimits(engine.model, *fixed, foreign=foreign)

    @property
    def seq_len(self) -> int:
        """The longest that a sequence can be."""
        return min(self.max_seq_len or self.model.max_positions, self.model.max_positions)

    def cite(self, name: str) -> str:
        return (
            self.config.cite(f"limits.{name}") if self.config else f"the engine's limits.{name}={getattr(self, name)}"
        )

    def cite_seq_len(self) -> str:
        stated = self.seq_len < self.model.max_positions
        return self.cite("max_seq_len") if stated else f"the model's {self.model.max_positions:,} positions"

    def raise_limits_fix(self, **limits: int) -> Fix:
        overrides: Fix = {f"limits.{name}": value for name, value in limits.items()}
        return overrides if self.config else Rebuild(overrides)

    def exceeded(self, input_len: int, seq_len: int) -> dict[str, int]:
        needed = {"max_input_len": input_len, "max_seq_len": seq_len}
        return {name: value for name, value in needed.items() if value > (getattr(self, name) or value)}

    def problems(self) -> Iterator[Problem]:
        """Where stated limits disagree with the model or with each other."""
        config, positions = self.config, self.model.max_positions
        if config and (self.max_seq_len or 0) > positions:
            cause = f"exceeds the model's {positions:,} positions"
            yield config.problem(
                "limits.max_seq_len", cause, self.raise_limits_fix(max_seq_len=positions), limit=positions
            )
        if config and (self.max_input_len or 0) > self.seq_len:
            fix = self.raise_limits_fix(max_input_len=self.seq_len - 1)
            yield config.problem("limits.max_input_len", f"exceeds {self.cite_seq_len()}", fix, limit=self.seq_len)

    def beam_problems(self, beams: int) -> Iterator[Problem]:
        if beams <= (width := self.max_beam_width or beams):
            return
        fixes = [self.raise_limits_fix(max_beam_width=beams), *[{"generation.num_beams": width}] * (not self.config)]
        problem = Problem(f"exceeds {self.cite('max_beam_width')}", fixes, "", "generation.num_beams", beams, width)
        if self.foreign:
            cause = ", which TensorRT-LLM reports as too many beams or as a shape error on cache_indirection"
            advice = f"Build it again with --max_beam_width {beams}, or drop engine= to have that done"
            problem = problem._replace(cause=problem.cause + cause, fixes=(), advice=advice)
        yield problem

    def budget(self, new_tokens: int) -> "PromptBudget":
        if new_tokens >= self.seq_len:
            key, cause = "generation.max_new_tokens", f"leaves no room for a prompt within {self.cite_seq_len()}"
            raise Refused(Problem(cause, [{key: self.seq_len // 2}], "", key, new_tokens, self.seq_len - 1))
        return PromptBudget(self, new_tokens)


@dataclass(frozen=True)
class PromptBudget:
    """How long a prompt may be, and why."""

    limits: FixedLimits
    new_tokens: int

    @property
    def tokens(self) -> int:
        by_sequence = self.limits.seq_len - self.new_tokens
        return min(by_sequence, self.limits.max_input_len or by_sequence)

    @property
    def countable(self) -> int:
        """Up to this length the exact count is worth its cost, since an override could make room for it."""
        return self.limits.model.max_positions if self.limits.config else self.limits.seq_len

    def check(self, length: int, *, at_least: bool = False, unit: str = "tokens") -> None:
        """The refusal is still to be given its subject."""
        if length <= self.tokens:
            return
        limits, total, positions = self.limits, length + self.new_tokens, self.limits.model.max_positions
        exceeded = limits.exceeded(length, total)
        fixes = [limits.raise_limits_fix(**exceeded)] if total <= positions and not at_least else []
        cause = f"has {'over ' * at_least}{length:,} {unit}"
        if "max_input_len" in exceeded and (fixes or self.new_tokens == 1):
            cause += f", which exceeds {limits.cite('max_input_len')}"
        else:
            limit = limits.cite_seq_len() if fixes or not limits.config else f"the model's {positions:,} positions"
            cause += f"; with {self.new_tokens:,} new ones that exceeds {limit}"
            if length < limits.seq_len and not at_least and "max_input_len" not in exceeded:
                fixes.append({"generation.max_new_tokens": limits.seq_len - length})
        fixes.append({"prompts.overflow": "keep_end"})
        raise Refused(Problem(cause, fixes, value=length, limit=self.tokens))


class TruncationBudget(PromptBudget):
    """For a prompt that is cut after it has been tokenized whole, which takes some hundred bytes a character."""

    @property
    def tokens(self) -> int:
        return max(_MOST_BEFORE_TRUNCATION, 2 * self.limits.seq_len)

    @property
    def countable(self) -> int:
        return self.tokens

    def check(self, length: int, *, at_least: bool = False, unit: str = "tokens") -> None:
        if length > self.tokens:
            cause = f"has over {self.tokens:,} {unit}, which is too long even to truncate"
            raise Refused(Problem(cause, (), "Shorten it", value=length, limit=self.tokens))
