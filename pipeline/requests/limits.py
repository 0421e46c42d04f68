"""Checks requests against the limits of an engine or a plan, and finds the overrides that would make them fit."""

from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.config import Config
from pipeline.errors import Fix, Problem, Rebuild, Refused
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.model import ModelSpec

_MIN_TRUNCATION_BUDGET_TOKENS = 2**18


@dataclass(frozen=True)
class FixedLimits:
    """The limits that the user set, or that an engine was built with. None stands for `auto`, which fits the work."""

    model: ModelSpec
    max_batch_size: int | None
    max_input_len: int | None
    max_seq_len: int | None
    max_beam_width: int | None
    config: Config | None = None  # None for a built engine, whose limits no override can raise
    foreign: bool = False  # the user built the engine with TensorRT-LLM, and so knows that tool's flags and errors

    @staticmethod
    def from_config(config: Config, model: ModelSpec) -> "FixedLimits":
        """Returns the limits in the `limits` settings, with `max` as the model's positions and `auto` as None."""

        def resolve(setting: int | str) -> int | None:
            if isinstance(setting, int):
                return setting
            return model.max_positions if setting == "max" else None

        limits = config.settings.limits
        return FixedLimits(
            model,
            max_batch_size=resolve(limits.max_batch_size),
            max_input_len=resolve(limits.max_input_len),
            max_seq_len=resolve(limits.max_seq_len),
            max_beam_width=resolve(limits.max_beam_width),
            config=config,
        )

    @staticmethod
    def from_engine(engine: EngineSpec, *, foreign: bool = False) -> "FixedLimits":
        """Returns the limits that the engine was built with."""
        limits = engine.limits
        return FixedLimits(
            engine.model,
            max_batch_size=limits.max_batch_size,
            max_input_len=limits.max_input_len,
            max_seq_len=limits.max_seq_len,
            max_beam_width=limits.max_beam_width,
            foreign=foreign,
        )

    @property
    def seq_len(self) -> int:
        """Returns the longest possible sequence: `max_seq_len`, but no more than the model's positions."""
        return min(self.max_seq_len or self.model.max_positions, self.model.max_positions)

    def cite(self, name: str) -> str:
        """Returns `limits.NAME=value` for a message, with where the value comes from."""
        if self.config:
            return self.config.cite(f"limits.{name}")
        return f"the engine's limits.{name}={getattr(self, name)}"

    def cite_positions(self) -> str:
        """Returns a phrase for a message, such as "the model's 4,096 positions"."""
        return f"the model's {self.model.max_positions:,} positions"

    def cite_seq_len(self) -> str:
        """Returns a phrase that names the bound on a sequence: `limits.max_seq_len`, or the model's positions."""
        if self.seq_len < self.model.max_positions:
            return self.cite("max_seq_len")
        return self.cite_positions()

    def raise_limits_fix(self, **limits: int) -> Fix:
        """Returns the fix that sets these limits. For a built engine, the fix says that a rebuild is needed."""
        overrides: Fix = {f"limits.{name}": value for name, value in limits.items()}
        return overrides if self.config else Rebuild(overrides)

    def exceeded(self, input_len: int, seq_len: int) -> dict[str, int]:
        """Returns the limits that a request of these lengths exceeds, by name, each with the value that it needs."""
        needed = {}
        if self.max_input_len and input_len > self.max_input_len:
            needed["max_input_len"] = input_len
        if self.max_seq_len and seq_len > self.max_seq_len:
            needed["max_seq_len"] = seq_len
        return needed

    def problems(self) -> Iterator[Problem]:
        """Yields a problem for each limit in the settings that exceeds the model's positions or another limit."""
        if not self.config:
            return
        positions = self.model.max_positions
        if self.max_seq_len and self.max_seq_len > positions:
            fix = self.raise_limits_fix(max_seq_len=positions)
            yield self.config.problem("limits.max_seq_len", f"exceeds {self.cite_positions()}", fix, limit=positions)
        if self.max_input_len and self.max_input_len > self.seq_len:
            fix = self.raise_limits_fix(max_input_len=self.seq_len - 1)
            yield self.config.problem("limits.max_input_len", f"exceeds {self.cite_seq_len()}", fix, limit=self.seq_len)

    def beam_problems(self, num_beams: int) -> Iterator[Problem]:
        """Yields a problem if `num_beams` exceeds `max_beam_width`."""
        width = self.max_beam_width
        if not width or num_beams <= width:
            return

        cause = f"exceeds {self.cite('max_beam_width')}"
        fixes = []
        advice = ""
        if self.foreign:
            cause += ", which TensorRT-LLM reports as too many beams or as a shape error on cache_indirection"
            advice = f"Build it again with --max_beam_width {num_beams}, or drop engine= to have that done"
        else:
            fixes.append(self.raise_limits_fix(max_beam_width=num_beams))
            if not self.config:
                fixes.append({"generation.num_beams": width})
        yield Problem(cause, fixes, advice, key="generation.num_beams", value=num_beams, limit=width)

    def budget(self, new_tokens: int) -> "PromptBudget":
        """Returns the room for a prompt beside `new_tokens` of answer. Raises Refused if there is none."""
        if new_tokens >= self.seq_len:
            key = "generation.max_new_tokens"
            cause = f"leaves no room for a prompt within {self.cite_seq_len()}"
            fixes = [{key: self.seq_len // 2}]
            raise Refused(Problem(cause, fixes, key=key, value=new_tokens, limit=self.seq_len - 1))
        return PromptBudget(self, new_tokens)


@dataclass(frozen=True)
class PromptBudget:
    """The room that the limits leave for a prompt whose answer may have `new_tokens` tokens."""

    limits: FixedLimits
    new_tokens: int

    @property
    def tokens(self) -> int:
        """Returns the most tokens that the prompt may have."""
        room = self.limits.seq_len - self.new_tokens
        return min(room, self.limits.max_input_len or room)

    @property
    def max_tokens_to_count(self) -> int:
        """Returns the length up to which a prompt is counted exactly. No override could make a longer one fit."""
        return self.limits.model.max_positions if self.limits.config else self.limits.seq_len

    def check(self, length: int, *, is_lower_bound: bool = False, unit: str = "tokens") -> None:
        """Raises Refused if a prompt of this length does not fit. The caller adds the prompt's name as the subject.

        The problem has a limit and no key, which is how a server recognizes a context overflow.
        """
        if length <= self.tokens:
            return

        limits = self.limits
        total = length + self.new_tokens
        exceeded = limits.exceeded(length, total)
        can_raise_limits = total <= limits.model.max_positions and not is_lower_bound
        fixes = [limits.raise_limits_fix(**exceeded)] if can_raise_limits else []

        cause = f"has over {length:,} {unit}" if is_lower_bound else f"has {length:,} {unit}"
        if "max_input_len" in exceeded and (can_raise_limits or self.new_tokens == 1):
            cause += f", which exceeds {limits.cite('max_input_len')}"
        else:
            bound = limits.cite_seq_len() if can_raise_limits or not limits.config else limits.cite_positions()
            cause += f"; with {self.new_tokens:,} new ones that exceeds {bound}"
            if length < limits.seq_len and not is_lower_bound and "max_input_len" not in exceeded:
                fixes.append({"generation.max_new_tokens": limits.seq_len - length})

        fixes.append({"prompts.overflow": "keep_end"})
        raise Refused(Problem(cause, fixes, value=length, limit=self.tokens))


class TruncationBudget(PromptBudget):
    """The budget of a prompt that is truncated after it has been tokenized whole.

    This budget bounds only the tokenizer's memory, which is some hundred bytes for each character.
    """

    @property
    def tokens(self) -> int:
        return max(_MIN_TRUNCATION_BUDGET_TOKENS, 2 * self.limits.seq_len)

    @property
    def max_tokens_to_count(self) -> int:
        return self.tokens

    def check(self, length: int, *, is_lower_bound: bool = False, unit: str = "tokens") -> None:
        if length > self.tokens:
            cause = f"has over {self.tokens:,} {unit}, which is too long even to truncate"
            raise Refused(Problem(cause, advice="Shorten it", value=length, limit=self.tokens))
