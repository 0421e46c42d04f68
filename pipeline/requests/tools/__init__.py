"""Tool calls and reasoning, in each model's own format: into the prompt, into a grammar, and out of the answer."""

from pipeline.requests.tools.assistant import Assistant, Turn
from pipeline.requests.tools.offer import Offer, call_id

__all__ = ["Assistant", "Offer", "Turn", "call_id"]
