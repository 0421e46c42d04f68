"""What an answer is found to hold, piece by piece and as a whole."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    name: str


@dataclass(frozen=True)
class Arguments:
    """The model's own characters."""

    index: int
    text: str


Event = Content | Reasoning | CallStart | Arguments


class Call(NamedTuple):
    name: str
    arguments: str


class Reply(NamedTuple):
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()


def gather(events: Iterable[Event]) -> Reply:
    content, reasoning, calls = "", "", list[Call]()
    for event in events:
        match event:
            case Content(text):
                content += text
            case Reasoning(text):
                reasoning += text
            case CallStart(_, name):
                calls.append(Call(name, ""))
            case Arguments(index, text):
                calls[index] = Call(calls[index].name, calls[index].arguments + text)
    return Reply(content, reasoning, tuple(calls))
