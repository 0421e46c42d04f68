"""Limits: those that were promised are held to, and those left `auto` follow the work."""

from collections.abc import Callable
from dataclasses import dataclass

from pipeline.config.compose import Config
from pipeline.errors import Problems, Refused
from pipeline.spec.artifacts import Limits
from pipeline.spec.model import ModelSpec
from pipeline.spec.work import Generation

_FIRST_SEQ_LEN = 2048
_BATCH_SIZES = (8, 4, 2, 1)


@dataclass(frozen=True)
class Promises:
    """The limits that are fixed, by the user or by an engine that is already built."""

    model: ModelSpec
    max_batch_size: int | None
    max_input_len: int | None
    max_seq_len: int | None
    max_beam_width: int | None
    config: Config | None = None  # None for a built engine, whose limits no override can raise
    foreign: bool = False  # built by hand with TensorRT-LLM, so its user knows that tool's flags and errors

    @staticmethod
    def stated(config: Config, model: ModelSpec) -> "Promises":
        limits = config.settings.limits
        given = (limits.max_batch_size, limits.max_input_len, limits.max_seq_len, limits.max_beam_width)
        numbers = [model.max_positions if value == "max" else None if value == "auto" else value for value in given]
        return Promises(model, numbers[0], numbers[1], numbers[2], numbers[3], config)

    @staticmethod
    def built(limits: Limits, model: ModelSpec, *, foreign: bool = False) -> "Promises":
        fixed = (limits.max_batch_size, limits.max_input_len, limits.max_seq_len, limits.max_beam_width)
        return Promises(model, *fixed, foreign=foreign)

    @property
    def seq_len(self) -> int:
        """The longest that a sequence can be."""
        return min(self.max_seq_len or self.model.max_positions, self.model.max_positions)

    def cite(self, name: str) -> str:
        if self.config:
            return self.config.cite(f"limits.{name}")
        return f"the engine's limits.{name}={getattr(self, name)}"

    def cite_seq_len(self) -> str:
        stated = self.seq_len < self.model.max_positions
        return self.cite("max_seq_len") if stated else f"the model's {self.model.max_positions:,} positions"

    def raising(self, **limits: int) -> str:
        overrides = " ".join(f"limits.{name}={value}" for name, value in limits.items())
        return overrides if self.config else f"a new engine built with {overrides}"

    def check(self) -> None:
        """That the promises agree with the model and with each other."""
        positions, problems = self.model.max_positions, Problems()
        if (self.max_seq_len or 0) > positions:
            problems.add(
                f"{self.cite('max_seq_len')} exceeds the model's {positions:,} positions. "
                f"Try limits.max_seq_len={positions}."
            )
        if (self.max_input_len or 0) > self.seq_len:
            problems.add(
                f"{self.cite('max_input_len')} exceeds {self.cite_seq_len()}. "
                f"Try limits.max_input_len={self.seq_len - 1}."
            )
        problems.check()

    def check_beams(self, generation: Generation) -> None:
        beams = generation.num_beams
        if beams > (self.max_beam_width or beams):
            cause = f"generation.num_beams={beams} exceeds {self.cite('max_beam_width')}"
            if self.foreign:
                raise Refused(
                    f"{cause}, which TensorRT-LLM reports as too many beams or as a shape error on cache_indirection. "
                    f"Build it again with --max_beam_width {beams}, or drop engine= to have that done."
                )
            raise Refused(f"{cause}. Try {self.raising(max_beam_width=beams)}.")

    def room(self, new_tokens: int) -> "Room":
        if new_tokens >= self.seq_len:
            raise Refused(
                f"generation.max_new_tokens={new_tokens} leaves no room for a prompt within {self.cite_seq_len()}. "
                f"Try generation.max_new_tokens={self.seq_len // 2}."
            )
        return Room(self, new_tokens)


@dataclass(frozen=True)
class Room:
    """How long a prompt may be, and why."""

    promises: Promises
    new_tokens: int

    @property
    def tokens(self) -> int:
        by_sequence = self.promises.seq_len - self.new_tokens
        return min(by_sequence, self.promises.max_input_len or by_sequence)

    def explain(self, length: int) -> str:
        promises, total = self.promises, length + self.new_tokens
        needed = {"max_input_len": length, "max_seq_len": total}
        exceeded = {name: value for name, value in needed.items() if value > (getattr(promises, name) or value)}
        fixes = [promises.raising(**exceeded)] if total <= promises.model.max_positions else []
        if "max_input_len" in exceeded and fixes:
            cause = f", which exceeds {promises.cite('max_input_len')}"
        else:
            limit = promises.cite_seq_len() if fixes else f"the model's {promises.model.max_positions:,} positions"
            cause = f"; with {self.new_tokens:,} new ones that exceeds {limit}"
            if length < promises.seq_len and "max_input_len" not in exceeded:
                fixes.append(f"generation.max_new_tokens={promises.seq_len - length}")
        return f"has {length:,} tokens{cause}. Try {' or '.join([*fixes, 'prompts.overflow=keep_end'])}."


def resolve_limits(promises: Promises, generation: Generation, needed: int, fits: Callable[[Limits], bool]) -> Limits:
    """The sequence length moves in doublings, so that small changes to the prompts reuse the engine."""
    seq_len = promises.max_seq_len or _FIRST_SEQ_LEN
    needed = max(needed, (promises.max_input_len or 0) + generation.max_new_tokens)
    while not promises.max_seq_len and seq_len < needed:
        seq_len *= 2
    seq_len = min(seq_len, promises.model.max_positions)
    candidates = [
        Limits(batch, promises.max_input_len or seq_len - 1, seq_len, promises.max_beam_width or generation.num_beams)
        for batch in ((promises.max_batch_size,) if promises.max_batch_size else _BATCH_SIZES)
    ]
    return next(filter(fits, candidates), candidates[-1])
