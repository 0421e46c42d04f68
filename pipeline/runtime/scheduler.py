"""Continuous batching: requests join and leave the batch between steps, and prompts enter in chunks."""

from bisect import insort
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from pipeline.models.tokenizer import Tokenizer
from pipeline.runtime.contiguous.step import SlotStep
from pipeline.runtime.groups import Queued
from pipeline.runtime.prefixes import Prefix, Reuse, block_size
from pipeline.runtime.sequences import Sampling, SequenceGroup
from pipeline.runtime.slots import Row, Slots
from pipeline.runtime.speculation import Speculator
from pipeline.spec.artifacts import EngineSpec
from pipeline.spec.base import Array
from pipeline.spec.work import LOCAL_OWNER, Generated, GenerateRequest, Request, Update


@dataclass(eq=False)
class _Member:
    ticket: int
    group: SequenceGroup
    prompt: Array
    reuse: Reuse | None
    owner: str | None
    rows: list[Row] = field(default_factory=list)
    cached: int = 0  # tokens of the prompt
    guessed: int = 0
    accepted: int = 0


class Scheduler:
    def __init__(
        self,
        forward: Callable[[SlotStep], Array],
        engine: EngineSpec,
        tokenizer: Tokenizer | None,
        chunk: int,
        top_k: int,
        reuse: Reuse | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        self._forward, self._chunk, self._top_k = forward, chunk, top_k
        self._engine, self._tokenizer = engine, tokenizer
        self._reuse, self._speculator = reuse, speculator
        self._slots = Slots(engine.limits.slots)
        self._queued: deque[Queued] = deque()
        self._prefilling: deque[_Member] = deque()  # only the first of them has a slot yet
        self._decoding: list[_Member] = []
        self._updates: list[tuple[int, Update]] = []

    @property
    def busy(self) -> bool:
        return bool(self._queued or self._prefilling or self._decoding)

    def submit(self, ticket: int, request: Request) -> None:
        insort(self._queued, Queued(ticket, request), key=lambda queued: queued.request.priority)

    def cancel(self, ticket: int) -> None:
        self._queued = deque(entry for entry in self._queued if entry.ticket != ticket)
        for members in (self._prefilling, self._decoding):
            for member in [member for member in members if member.ticket == ticket]:
                self._slots.release(member.rows)
                self._keep(member, member.rows)
                members.remove(member)

    def step(self) -> list[tuple[int, Update]]:
        """About one chunk of prefill, then one token for every decoding sequence. Returns what there is to tell."""
        self._admit()
        budget = self._chunk
        while self._prefilling and budget > 0:
            budget -= self._prefill(self._prefilling[0])
        if self._decoding and not self._speculate():
            self._decode()
        updates, self._updates = self._updates, []
        return updates

    def _admit(self) -> None:
        most = self._engine.limits.max_batch_size
        while self._queued and (members := len(self._prefilling) + len(self._decoding)) < most:
            if not (group := self._queued[0].group(self._engine, self._tokenizer, idle=not members)):
                return
            first = self._queued.popleft()
            reuse = self._reuse if first.request.reuse_prefix else None
            owner = first.request.cache_owner if isinstance(first.request, GenerateRequest) else LOCAL_OWNER
            self._prefilling.append(_Member(first.ticket, group, np.array(group.prompt), reuse, owner))

    def _prefill(self, member: _Member) -> int:
        """Chunks begin at fixed places in a prompt, so its arithmetic does not depend on the batch."""
        group = member.group
        if not member.rows:
            self._decoding_rows()
            source, member.cached = self._reusable(member)
            # Clear of every slot that the decoding sequences may need while this prompt is read.
            member.rows = [self._slots.take(sum(other.group.width for other in self._decoding), source, member.cached)]
        (row,) = member.rows
        start, stop = row.length, min((row.length // self._chunk + 1) * self._chunk, len(group.prompt))
        while group.wanted(start, stop) + (stop == len(group.prompt)) > self._engine.limits.picked:
            stop -= 1
        last, wanted = stop == len(group.prompt), group.wanted(start, stop)
        tokens = [list(group.prompt[start:stop])]
        step = SlotStep(tokens, [start], row.slot, max(1, wanted + last), prompt_len=len(group.prompt))
        logits = self._run(step, [member])[0]
        row.length = stop
        if wanted:
            group.read_prompt(logits[:wanted])
        if last:
            self._prefilling.popleft()
            self._advance(member, logits[-1:])
        return stop - start

    def _reusable(self, member: _Member) -> tuple[int | None, int]:
        """The slot that its prompt can begin from, and with how many tokens. Those that need logits are computed."""
        if not member.reuse:
            return None, 0
        live = {each.rows[0].slot: self._held(each, each.rows[0], each.prompt) for each in self._decoding if each.reuse}
        length = len(member.prompt)
        slot, shared = self._slots.most_alike(Prefix(member.prompt, self._is_long(length), member.owner), live)
        usable = min(shared, length - 1 - member.group.wanted(0, length))
        taken = member.reuse.taken(usable, length, block_size(member.owner))
        return (slot, taken) if taken else (None, 0)

    def _keep(self, member: _Member, released: list[Row]) -> None:
        for row in released[:1] if member.reuse else ():
            self._slots.keep(row.slot, self._held(member, row, np.array([*member.group.prompt, *row.decoded])))

    def _held(self, member: _Member, row: Row, tokens: Array) -> Prefix:
        held = Prefix(tokens[: row.length], self._is_long(max(row.length, len(member.prompt))), member.owner)
        return member.reuse.offered(held, len(member.prompt)) if member.reuse else held

    def _is_long(self, length: int) -> bool:
        return length > (self._engine.rope_switch or length)

    def _decoding_rows(self) -> list[Row]:
        """Moved into the first slots, and in their order."""
        rows = [row for member in self._decoding for row in member.rows]
        self._slots.compact(rows)
        return sorted(rows, key=lambda row: row.slot)

    def _decode(self) -> None:
        rows = self._decoding_rows()
        members, self._decoding = self._decoding, []
        for member in members:
            if member.rows[0].length == self._engine.rope_switch:
                self._read_again(member)
        tokens, past = [row.decoded[-1:] for row in rows], [row.length for row in rows]
        logits = self._run(SlotStep(tokens, past), members)[:, 0]
        for row in rows:
            row.length += 1
        for member in members:
            slots = [row.slot for row in member.rows]
            self._advance(member, logits[slots] if len(slots) > 1 else logits[slots[0] : slots[0] + 1])

    def _speculate(self) -> bool:
        """A step that checks guesses, if one sequence has the engine to itself. A batch is a better use of one."""
        member, speculator = self._decoding[0], self._speculator
        if not (speculator and isinstance(member.group, Sampling)) or len(self._decoding) + len(self._prefilling) > 1:
            return False
        (row,), limits, switch = self._decoding_rows(), self._engine.limits, self._engine.rope_switch
        last = limits.max_seq_len if self._is_long(row.length) else switch or limits.max_seq_len
        if not self._slots.settled or row.length == last:  # a draft may read the slot
            return False
        room = min(last - row.length, limits.picked, self._chunk) - 1
        guesses = speculator.guess(member.group, row.decoded, room, member.cached)
        started, chosen = speculator.clock(), []
        logits = self._run(SlotStep([[row.decoded[-1], *guesses]], [row.length], picked=len(guesses) + 1), [member])[0]
        seconds = speculator.clock() - started
        member.guessed += len(guesses)
        for place, guess in enumerate([*guesses, None]):
            row.length += 1
            self._decoding.clear()
            self._advance(member, logits[place : place + 1], guess)
            chosen += row.decoded[-1:] if member.rows else []
            if chosen[place:] != [guess]:
                break
        speculator.learn(chosen, seconds)
        return True

    def _read_again(self, member: _Member) -> None:
        """Its next token takes it past longrope's switch, which changes the keys of every position."""
        for row in member.rows:
            tokens = [*member.group.prompt, *row.decoded[:-1]]
            for start in range(0, len(tokens), self._chunk):
                chunk = [tokens[start : start + self._chunk]]
                self._run(SlotStep(chunk, [start], row.slot, prompt_len=len(tokens) + 1), [member])

    def _run(self, step: SlotStep, members: list[_Member]) -> Array:
        """Asks for no more of the logits than these requests need."""
        greedy = all(member.group.greedy for member in members)
        top = not greedy and all(member.group.candidates() <= self._top_k for member in members)
        return self._forward(step._replace(copies=self._slots.pending_copies(), greedy=greedy, top=top))

    def _advance(self, member: _Member, logits: Array, guess: int | None = None) -> None:
        rows, branches = member.rows, member.group.advance(logits)
        member.rows = self._slots.branch(rows, branches)
        if member.rows:
            member.accepted += branches[0].token == guess
            self._decoding.append(member)
            if news := member.group.news():
                self._updates.append((member.ticket, news))
            return
        self._keep(member, rows)
        if isinstance(answer := member.group.answer(), Generated):
            answer = replace(answer, cached_tokens=member.cached, guessed=member.guessed, accepted=member.accepted)
        self._updates.append((member.ticket, answer))
