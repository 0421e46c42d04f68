"""Tool calls and reasoning, in each model's own format: into the prompt, into a grammar, and out of the answer."""

from pipeline.requests.tools.assistant import Assistant, AssistantTurn
from pipeline.requests.tools.offer import ToolOffer, new_call_id

__all__ = ["Assistant", "AssistantTurn", "ToolOffer", "new_call_id"]
