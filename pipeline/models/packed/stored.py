"""Packed matrices in a checkpoint."""

from collections.abc import Callable, Container, Iterable, Iterator
from itertools import count

from pipeline.quant import pack_nibbles, unpack_nibbles
from pipeline.quant.packed import Matrix, PackedMatrix
from pipeline.spec.base import Array

MAX_TENSORS_PER_PIECE = 4


def pieces_as_tensors(name: str, pieces: Iterable[Matrix]) -> Iterator[tuple[str, Array]]:
    """The pieces of one matrix stay apart, since each may group its inputs its own way or be left as floats."""
    for index, piece in enumerate(pieces):
        if not isinstance(piece, PackedMatrix):
            yield f"{name}.{index}.values", piece
            continue
        if piece.bits == 4:
            yield f"{name}.{index}.nibbles", pack_nibbles(piece.levels)
        else:
            yield f"{name}.{index}.levels", piece.levels
        for field in ("scales", "zero_points", "groups"):
            yield f"{name}.{index}.{field}", getattr(piece, field)


def read_pieces(name: str, names: Container[str], take: Callable[[str], Array]) -> Iterator[Matrix]:
    """What `pieces_as_tensors` wrote, or else the plain tensor."""
    if name in names:
        yield take(name)
        return
    for piece in (f"{name}.{index}" for index in count()):
        if f"{piece}.values" in names:
            yield take(f"{piece}.values")
        elif f"{piece}.groups" in names:
            scales, zero_points, groups = (take(f"{piece}.{field}") for field in ("scales", "zero_points", "groups"))
            if f"{piece}.levels" in names:
                yield PackedMatrix(take(f"{piece}.levels"), scales, zero_points, groups, 8)
            else:
                pairs = take(f"{piece}.nibbles")
                yield PackedMatrix(unpack_nibbles(pairs)[..., : len(groups)], scales, zero_points, groups, 4)
        else:
            return
