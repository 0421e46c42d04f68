"""The base class of every spec, and the value types that specs share."""

from typing import Annotated, Any, Literal

import msgspec
from numpy.typing import NDArray

Array = NDArray[Any]
Dtype = Literal["float32", "float16", "bfloat16"]
HALF_DTYPES: tuple[Dtype, ...] = ("float16", "bfloat16")
KvCache = Literal["auto", "fp8"]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]


class Frozen(msgspec.Struct, frozen=True):
    """A struct that is immutable, is compared by value, and has its types checked when it is read from JSON."""
