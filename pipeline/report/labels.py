"""Places the labels of a plot's dots, so that none covers another label or a dot, or leaves the plot."""

import math
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

Pixel = tuple[float, float]  # x, y

# page.html sets labels in a monospace font of 12 pixels, so their size is known here.
_CHAR_WIDTH = 7.4
_LINE_HEIGHT = 16
_DOT_RADIUS = 7
_GAPS = (9, 24, 40, 58)  # from a dot's centre to its label. All but the first need a leader line
_DIRECTIONS = ((1, 0), (-1, 0), (0, -1), (0, 1), (1, -1), (-1, -1), (1, 1), (-1, 1))


class Box(NamedTuple):
    """A rectangle, in pixels."""

    left: float
    top: float
    right: float
    bottom: float

    def overlaps(self, other: "Box") -> bool:
        is_apart_sideways = self.right <= other.left or other.right <= self.left
        return not is_apart_sideways and self.top < other.bottom and other.top < self.bottom

    def contains(self, other: "Box") -> bool:
        fits_sideways = self.left <= other.left and other.right <= self.right
        return fits_sideways and self.top <= other.top and other.bottom <= self.bottom


@dataclass(frozen=True)
class DotLabel:
    """A dot's text, and the place of that text's centre."""

    text: str
    x: float
    y: float
    leader_end: Pixel | None  # where a line from the dot meets the label, if the two are apart


class LabelPlacer:
    """Hands out the free room in a plot to labels, first come first served."""

    def __init__(self, area: Box, dots: Iterable[Pixel]) -> None:
        self._area = area
        self._taken: list[Box] = []  # by labels and their leader lines
        self._dots = [Box(x - _DOT_RADIUS, y - _DOT_RADIUS, x + _DOT_RADIUS, y + _DOT_RADIUS) for x, y in set(dots)]

    def place(self, dot: Pixel, texts: Sequence[str]) -> DotLabel | None:
        """Returns a label with the first of the texts for which there is room near the dot, or None if none fits."""
        for text in texts:
            for box, label in _candidates(dot, text):
                if not self._area.contains(box) or any(map(box.overlaps, chain(self._dots, self._taken))):
                    continue
                leader = _leader_boxes(dot, label.leader_end)
                if not any(part.overlaps(taken) for part in leader for taken in self._taken):
                    self._taken += [box, *leader]
                    return label
        return None


def _leader_boxes(dot: Pixel, end: Pixel | None) -> list[Box]:
    """Returns small boxes along the outer part of a leader line, or [] if there is no line."""
    if not end:
        return []
    points = [(dot[0] + share * (end[0] - dot[0]), dot[1] + share * (end[1] - dot[1])) for share in (0.4, 0.6, 0.8)]
    return [Box(x - 1, y - 1, x + 1, y + 1) for x, y in points]


def _candidates(dot: Pixel, text: str) -> Iterator[tuple[Box, DotLabel]]:
    """Yields the places around a dot for a text, nearest first."""
    half_width = _CHAR_WIDTH * sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text) / 2
    half_height = _LINE_HEIGHT / 2
    for gap in _GAPS:
        for dx, dy in _DIRECTIONS:
            reach = gap / math.hypot(dx, dy) if gap > _GAPS[0] else gap
            edge = (round(dot[0] + dx * reach, 1), round(dot[1] + dy * reach, 1))
            x = round(edge[0] + dx * half_width, 1)
            y = round(edge[1] + dy * half_height, 1)
            box = Box(x - half_width, y - half_height, x + half_width, y + half_height)
            yield box, DotLabel(text, x, y, edge if gap > _GAPS[0] else None)
