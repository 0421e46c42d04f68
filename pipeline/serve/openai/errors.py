"""Errors in the protocol's form."""

from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from pipeline.errors import Failed, Refused, RequestFailed
from pipeline.serve.async_engine import Busy
from pipeline.serve.preprocessing import BadRequest

HANDLED = (Refused, Busy, Failed, HTTPException)
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
}
_CODES = {
    401: "invalid_api_key",
    403: "foreign_origin",
    404: "unknown_url",
    405: "unknown_url",
    408: "request_timeout",
    413: "request_too_large",
    500: "server_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


class NoSuchModel(HTTPException):
    def __init__(self, served: str) -> None:
        super().__init__(404, f"There is no such model. This server has {served}.")


class Error(msgspec.Struct):
    status: int
    message: str
    code: str | None
    param: str | None = None

    @staticmethod
    def of(error: Exception) -> "Error":
        match error:
            case BadRequest():
                return Error(400, " ".join(error.problems), error.code, error.param)
            case Refused():
                return Error(400, " ".join(error.problems), "invalid_value")
            case Busy():
                return Error(429, str(error), "rate_limit_exceeded")
            case NoSuchModel():
                return Error(404, error.detail, "model_not_found", "model")
            case HTTPException():
                return Error(error.status_code, error.detail, _CODES.get(error.status_code))
            case RequestFailed():
                return Error(500, str(error), "server_error")
            case _:  # its own words name processes and files, which are the operator's business
                return Error(500, "The engine has failed, and the server is stopping.", "server_error")

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body(), self.status)


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, _HEADERS.get(status), "application/json")
