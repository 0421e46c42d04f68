"""A load generator that costs far less than the server: it parses no answer until the clock has stopped.

Run as a script, it reads one job a line from standard input, and writes one result a line.
"""

import asyncio
import json
import re
import resource
import sys
import time
from http.client import HTTPResponse
from io import BytesIO
from types import SimpleNamespace
from typing import Any

Json = dict[str, Any]
_LAST_CHUNK = b"\r\n0\r\n\r\n"
_LENGTH = re.compile(rb"^content-length: (\d+)\r$", re.IGNORECASE | re.MULTILINE)


class Client(asyncio.Protocol):
    """Sends its requests over one connection, each as soon as the last is answered."""

    def __init__(self, requests: list[bytes]) -> None:
        self.responses: list[bytes] = []
        self.done = asyncio.get_running_loop().create_future()
        self._requests = requests
        self._received = bytearray()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        transport.write(self._requests[0])

    def data_received(self, data: bytes) -> None:
        self._received += data
        if not _is_whole(self._received):
            return
        self.responses.append(bytes(self._received))
        self._received.clear()
        if len(self.responses) < len(self._requests):
            self.transport.write(self._requests[len(self.responses)])
        else:
            self.done.set_result(None)
            self.transport.close()

    def connection_lost(self, error: Exception | None) -> None:
        if not self.done.done():
            self.done.set_exception(error or ConnectionError("The server closed a connection early."))


def _is_whole(response: bytearray) -> bool:
    """Returns whether all of an HTTP response has arrived, by its Content-Length or its last chunk."""
    head_end = response.find(b"\r\n\r\n")
    if head_end < 0:
        return False
    length = _LENGTH.search(response, 0, head_end + 2)
    if length:
        return len(response) >= head_end + 4 + int(length[1])
    return response.endswith(_LAST_CHUNK)


def _request(job: Json, body: Json) -> bytes:
    """Returns the bytes of an HTTP POST of `body` to the job's host and path."""
    data = json.dumps(body).encode()
    head = f"POST {job['path']} HTTP/1.1\r\nHost: {job['host']}\r\nContent-Length: {len(data)}\r\n\r\n"
    return head.encode() + data


def _output_tokens(raw: bytes) -> int:
    """Returns how many tokens the answer has. Raises if it is an error, or has no text."""
    response = HTTPResponse(SimpleNamespace(makefile=lambda _: BytesIO(raw)))
    response.begin()
    body = response.read()
    lines = [line.removeprefix(b"data: ") for line in body.splitlines()]
    events = [json.loads(line) for line in lines if line not in (b"", b"[DONE]")]
    if response.status != 200 or any("error" in event for event in events):
        raise RuntimeError(f"A request failed with status {response.status}: {body[-500:]!r}")
    if not any(_text(choice) for event in events for choice in event["choices"]):
        raise RuntimeError(f"An answer has no text: {body[:500]!r}")
    return events[-1]["usage"]["completion_tokens"]


def _text(choice: Json) -> str:
    """Returns the text in a choice of a completion or a chat, streamed or not."""
    if "text" in choice:
        return choice["text"]
    return (choice.get("delta") or choice["message"])["content"]


async def _run(job: Json) -> Json:
    """Runs a job's clients at once. Returns the times `started` and `ended`, and each client's raw `responses`."""
    loop = asyncio.get_running_loop()
    clients = [Client([_request(job, body) for body in bodies]) for bodies in job["clients"]]
    started = time.monotonic()  # the same clock in every process
    await asyncio.gather(*(loop.create_connection(lambda c=client: c, job["host"], job["port"]) for client in clients))
    await asyncio.gather(*(client.done for client in clients))
    return {"started": started, "ended": time.monotonic(), "responses": [client.responses for client in clients]}


def main() -> None:
    """Runs each job on standard input. Prints the times `started` and `ended`, and each answer's count of `tokens`."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for line in sys.stdin:
        result = asyncio.run(_run(json.loads(line)))
        tokens = [_output_tokens(response) for responses in result.pop("responses") for response in responses]
        print(json.dumps(result | {"tokens": tokens}), flush=True)


if __name__ == "__main__":
    main()
