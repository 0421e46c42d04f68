"""The base of every description, and the value types they share."""

from typing import Annotated, Any, Literal

import msgspec
from numpy.typing import NDArray

Array = NDArray[Any]
Dtype = Literal["float32", "float16", "bfloat16"]
KvCache = Literal["auto", "fp8"]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]


class Frozen(msgspec.Struct, frozen=True):
    """Immutable, compared by value, and read from or written to JSON with its types checked."""
