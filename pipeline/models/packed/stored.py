"""How our checkpoints store a packed matrix: as pieces of rows, each of which is a few tensors."""

from collections.abc import Callable, Container, Iterable, Iterator
from itertools import count

from pipeline.quant import pack_nibbles, unpack_nibbles
from pipeline.quant.packed import Matrix, PackedMatrix
from pipeline.spec.base import Array

MAX_TENSORS_PER_PIECE = 4


def pieces_as_tensors(name: str, pieces: Iterable[Matrix]) -> Iterator[tuple[str, Array]]:
    """Yields the name and array of each tensor that stores a matrix.

    The pieces stay apart, since each may group its inputs its own way or be left as floats.
    """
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
    """Yields the one plain tensor of this name, or else the pieces that `pieces_as_tensors` stored, if any.

    `names` are the tensors that the checkpoint has, and `take` reads one.
    """
    if name in names:
        yield take(name)
        return
    for index in count():
        piece = f"{name}.{index}"
        if f"{piece}.values" in names:
            yield take(f"{piece}.values")
        elif f"{piece}.groups" in names:
            yield _read_packed_piece(piece, names, take)
        else:
            return


def _read_packed_piece(piece: str, names: Container[str], take: Callable[[str], Array]) -> PackedMatrix:
    """Returns one stored piece of a packed matrix, with its levels unpacked to a byte each."""
    scales = take(f"{piece}.scales")
    zero_points = take(f"{piece}.zero_points")
    groups = take(f"{piece}.groups")
    if f"{piece}.levels" in names:
        return PackedMatrix(take(f"{piece}.levels"), scales, zero_points, groups, bits=8)
    levels = unpack_nibbles(take(f"{piece}.nibbles"))[..., : len(groups)]  # an odd row was padded
    return PackedMatrix(levels, scales, zero_points, groups, bits=4)
