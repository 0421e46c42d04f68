"""What stands between a client and Triton, with a socket in Triton's place that notes what reaches it."""

import asyncio
import re
import socket
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

import pipeline
from pipeline.config import settings_of
from pipeline.config.schema import ServeSettings
from pipeline.models import tokenizer
from pipeline.serve.preprocessing import RequestPreprocessor
from pipeline.serve.triton.gateway import HTTP_SOCKET, Gateway
from pipeline.serve.triton.tensors import prepare_requests

POST = b"POST /v2/models/ensemble/generate HTTP/1.1\r\nHost: localhost\r\n"
HEALTH = b"GET /v2/health/ready HTTP/1.1\r\nHost: 10.1.2.3\r\n"
KEY = b"Authorization: Bearer right\r\n"
HIDDEN = POST + b"\r\n"


async def through_gateway(sent, key):
    """Returns the bytes that reached Triton, and the status of the gateway's refusal, if any."""
    reached = asyncio.get_running_loop().create_future()

    async def triton(reader, writer):
        reached.set_result(await reader.read())
        writer.close()

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with TemporaryDirectory() as sockets:
        async with await asyncio.start_unix_server(triton, Path(sockets, HTTP_SOCKET)):
            gateway = Gateway(ServeSettings(allowed_hosts=("models.example",)), key, Path(sockets))
            await gateway.start("127.0.0.1", {"port": port, "grpc_port": 0})
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(sent)
            writer.write_eof()
            status = re.match(rb"HTTP/1.1 (\d+)", await reader.read())
            writer.close()
            await gateway.close()
            return await reached, status and int(status[1])


@pytest.mark.parametrize(
    ("key", "passed", "refused", "status"),
    [
        ("right", POST + KEY + b"Content-Length: 2\r\n\r\n{}", b"", None),
        ("right", POST + KEY + b"Transfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n", HIDDEN, 403),
        ("right", HEALTH + b"\r\n", HIDDEN, 403),
        ("right", b"", POST + b"Authorization: Bearer wrong\r\n\r\n", 403),
        ("right", b"", HEALTH + b"Content-Length: %d\r\n\r\n" % len(HIDDEN) + HIDDEN, 403),
        ("right", b"", HEALTH + b"Transfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 403),
        ("right", b"", HEALTH + b"X: a\n\n" + HIDDEN, 400),
        ("right", b"", POST + KEY + b"Content-Length: 2\r\nContent-Length: 0\r\n\r\n{}", 400),
        (None, POST + b"Origin: http://localhost:3000\r\n\r\n", b"", None),
        (None, HIDDEN.replace(b"localhost", b"models.example"), b"", None),
        (None, b"", POST + b"Origin: https://evil.example\r\n\r\n", 403),
        (None, HEALTH + b"\r\n", HIDDEN.replace(b"localhost", b"evil.example"), 403),
    ],
)
def test_only_what_was_checked_reaches_triton(key, passed, refused, status):
    assert asyncio.run(through_gateway(passed + refused, key)) == (passed, status)


def test_a_client_of_triton_can_name_its_prefixes_owner(llama):
    plan = pipeline.plan([llama.override])
    words = tokenizer.from_files(plan.tokenizer_files)
    clients = RequestPreprocessor(plan.engine, plan.generation, settings_of(plan).prompts, words)
    inputs = {"text_input": [["a"]] * 4, "cache_salt": [["ann"], ["bob"], ["ann"], [""]]}
    ann, bob, again, nobody = (request.cache_owner for request in prepare_requests(inputs, clients, chat=False))
    assert (ann == again, len({ann, bob, nobody}), nobody) == (True, 3, None)
