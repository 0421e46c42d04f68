"""The operations that the decoder is written against. A backend runs them, or records them in a graph."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from pipeline.spec.model import Attention, Experts

T = TypeVar("T")  # a backend's tensor, or its name in a graph


class Ops(ABC, Generic[T]):
    """Operations on the tokens of one step. A `name` is that of a module in this rank's checkpoint."""

    @abstractmethod
    def embed(self, name: str) -> T:
        """Returns each token's row of the embedding."""

    @abstractmethod
    def embed_positions(self, name: str) -> T:
        """Returns each token's row of a table of learned positions."""

    @abstractmethod
    def add(self, x: T, y: T) -> T:
        """Returns x + y."""

    @abstractmethod
    def scale(self, x: T, factor: float) -> T:
        """Returns x times a constant."""

    @abstractmethod
    def norm(self, x: T, name: str) -> T:
        """Returns the model's RMS norm or layer norm of x, computed in float32 since float16's squares overflow."""

    def add_norm(self, x: T, residual: T, name: str) -> tuple[T, T]:
        """Returns x + residual, and the norm of that sum."""
        total = self.add(x, residual)
        return total, self.norm(total, name)

    @abstractmethod
    def linear(self, x: T, name: str) -> T:
        """Returns a projection of x, with its bias. A gated MLP's `fc` gives the gate's outputs and then its own."""

    @abstractmethod
    def partial_linear(self, x: T, name: str) -> T:
        """Returns this rank's term of a projection that is split by inputs. Only the first rank's has the bias."""

    @abstractmethod
    def qk_norm(self, qkv: T, name: str) -> T:
        """Returns this rank's queries, keys and values side by side, with the first two normalized."""

    @abstractmethod
    def attention(self, qkv: T, name: str, layer: int, how: Attention) -> T:
        """Returns attention over this rank's `layer`, after applying positions and appending to its KV cache."""

    @abstractmethod
    def activate(self, x: T) -> T:
        """Returns the model's activation function of x."""

    @abstractmethod
    def gated_activate(self, x: T, width: int) -> T:
        """Returns the first `width` channels times the activation of the next `width`."""

    @abstractmethod
    def experts(self, x: T, name: str, how: Experts) -> T:
        """Returns this rank's term of the chosen experts' outputs, weighted by the router."""

    @abstractmethod
    def all_reduce(self, x: T) -> T:
        """Returns the sum of x over the ranks of this pipeline stage."""

    def keep_across_all_reduce(self, x: T) -> T:
        """Returns x, in a form that can still be read after the next all-reduce."""
        return x

    @abstractmethod
    def select_logit_tokens(self, x: T) -> T:
        """Returns the rows of the tokens that get logits."""

    @abstractmethod
    def to_logits(self, x: T, scale: float, cap: float | None) -> T:
        """Returns the head's outputs in float32, times `scale`, and then as cap * tanh(x / cap) if there is a cap."""
