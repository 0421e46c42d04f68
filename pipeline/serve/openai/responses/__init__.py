"""`POST /v1/responses`, without stored state: a client sends the whole conversation each time."""

from msgspec.structs import replace

from pipeline.serve.openai.conversation import prepare_turn
from pipeline.serve.openai.formatting import PreparedRequest, ServedModel
from pipeline.serve.openai.responses.formatting import ResponseFormatter
from pipeline.serve.openai.responses.request import ResponseBody


def prepare_response(model: ServedModel, body: ResponseBody) -> PreparedRequest:
    """Returns the engine's one request for the assistant's next turn, and its formatter.

    Raises Refused if the request cannot be met, and ServerBusy if the server is full.
    """
    model.engine.check_capacity(1)
    turn = prepare_turn(body.to_conversation(), model.engine.preprocessor)
    request = replace(turn.request, stream=body.stream)
    return PreparedRequest([request], ResponseFormatter(body, model, turn), body.stream)
