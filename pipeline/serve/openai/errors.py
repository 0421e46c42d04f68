"""Errors in the format of OpenAI's API."""

from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from pipeline.errors import Failed, Refused, RequestFailed
from pipeline.serve.errors import BadRequest, ServerBusy

# These become error responses. Any other exception is a bug, and is left to uvicorn.
API_EXCEPTIONS = (Refused, ServerBusy, Failed, HTTPException)

_TYPE_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
}
_CODE_BY_STATUS = {
    401: "invalid_api_key",
    403: "foreign_origin",
    404: "unknown_url",
    405: "unknown_url",
    408: "request_timeout",
    413: "request_too_large",
    500: "server_error",
}
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}


class ModelNotFound(HTTPException):
    """The request names another model than `serve.model_name`."""

    def __init__(self, served_model: str) -> None:
        super().__init__(404, f"There is no such model. This server has {served_model}.")


class ErrorInfo(msgspec.Struct):
    """The contents of an error response."""

    status: int
    message: str
    code: str | None
    param: str | None = None

    @staticmethod
    def from_exception(error: Exception) -> "ErrorInfo":
        """Returns what the client is told about one of the `API_EXCEPTIONS`."""
        match error:
            case BadRequest():
                return ErrorInfo(400, " ".join(error.problems), error.code, error.param)
            case Refused():
                return ErrorInfo(400, " ".join(error.problems), "invalid_value")
            case ServerBusy():
                return ErrorInfo(429, str(error), "rate_limit_exceeded")
            case ModelNotFound():
                return ErrorInfo(404, error.detail, "model_not_found", "model")
            case HTTPException():
                return ErrorInfo(error.status_code, error.detail, _CODE_BY_STATUS.get(error.status_code))
            case RequestFailed():
                return ErrorInfo(500, str(error), "server_error")
            case _:  # the message of an engine failure names processes and files, which only the operator may see
                return ErrorInfo(500, "The engine has failed, and the server is stopping.", "server_error")

    def to_json(self) -> dict[str, Any]:
        """Returns OpenAI's error object, whose `type` follows from the status."""
        error_type = _TYPE_BY_STATUS.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": error_type, "param": self.param, "code": self.code}}

    def to_response(self) -> Response:
        return json_response(self.to_json(), self.status)


def json_response(content: Any, status: int = 200) -> Response:
    """Returns a JSON response, with the headers that its status calls for."""
    return Response(msgspec.json.encode(content), status, _HEADERS_BY_STATUS.get(status), "application/json")
