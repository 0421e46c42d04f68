"""The middleware that runs inside vLLM, in front of an application that repeats what it was sent."""

import asyncio
import json

import pytest

from pipeline.guard.middleware import Guard
from pipeline.guard.settings import GuardSettings

CHAT = "/v1/chat/completions"
USER = {"role": "user", "content": "Hi"}
SYSTEM = {"role": "system", "content": "Be brief."}
KEY = {"authorization": "Bearer right"}


async def echo(scope, receive, send):
    body = (await receive())["body"]
    assert dict(scope["headers"])[b"content-length"] == b"%d" % len(body)
    await send({"status": 200})
    await send({"body": body})


def call(path=CHAT, body=b"{}", headers=None, address="127.0.0.1", kind="http", **settings):
    """Returns the status, or a WebSocket's close code, and the body that came back."""
    if not isinstance(body, bytes):
        body = json.dumps(body).encode()
    headers = {"content-length": str(len(body)), **(headers or {})}
    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
    scope = {"type": kind, "method": "POST", "path": path, "headers": pairs, "server": (address, 8000)}
    sent = []

    async def receive():
        return {"type": "http.request", "body": body}

    async def send(event):
        sent.append(event)

    asyncio.run(Guard(echo, GuardSettings(**settings))(scope, receive, send))
    return sent[0].get("status", sent[0].get("code")), sent[-1].get("body")


def forwarded(body, path=CHAT, **settings):
    return json.loads(call(path, body, **settings)[1])


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("PIPELINE_API_KEY", raising=False)


@pytest.mark.parametrize("path", [CHAT, "/invocations", "/metrics", "/health_generate", "/health/", "/next-year"])
def test_every_route_but_health_needs_the_key(monkeypatch, path):
    monkeypatch.setenv("PIPELINE_API_KEY", "right")
    assert call(path)[0] == 401
    assert call(path, headers={"authorization": "Bearer wröng"})[0] == 401
    assert call(path, kind="websocket")[0] == 1008
    assert call(path, headers=KEY)[0] == 200
    assert call("/health")[0] == 200


def test_without_a_key_other_machines_and_web_pages_are_kept_out():
    assert call(address="192.0.2.1")[0] == 401
    assert call(address="192.0.2.1", headers={"host": "192.0.2.9:80"}, allow_unauthenticated=True)[0] == 200
    assert call(headers={"origin": "https://example.org"})[0] == 403
    assert call(headers={"host": "example.org"})[0] == 403
    assert call(headers={"host": "example.org"}, allowed_hosts=["example.org"])[0] == 200


def test_a_body_is_limited_and_one_that_is_no_object_is_left_for_the_server():
    assert call("/invocations", b"x" * 11, max_body_bytes=10)[0] == 413
    for body in (b"{", b"[1]", b"\xff", b"[" * 100_000):
        assert call(body=body) == (200, body)


def test_the_system_prompt_is_added_only_to_a_conversation_without_one():
    own = {"role": "developer", "content": "Be long."}
    assert forwarded({"messages": [USER]}, system="Be brief.")["messages"] == [SYSTEM, USER]
    assert forwarded({"messages": [own, USER]}, system="Be brief.")["messages"] == [own, USER]
    assert forwarded({"messages": 3}, system="Be brief.")["messages"] == 3
    assert forwarded({"input": "Hi"}, "/v1/responses", system="Be brief.")["instructions"] == "Be brief."
    assert "instructions" not in forwarded({"input": [own]}, "/v1/responses", system="Be brief.")


def test_a_default_yields_to_the_client():
    settings = {"defaults": {"stop": ["."], "seed": 3}, "json_schema": {"type": "object"}, "end_token_ids": [2]}
    plain = forwarded({"seed": None}, **settings)
    assert (plain["stop"], plain["seed"], plain["stop_token_ids"]) == (["."], 3, [2])
    assert plain["structured_outputs"] == {"json": {"type": "object"}}
    own = forwarded({"seed": 0, "tools": [{}], "ignore_eos": True}, **settings)
    assert own["seed"] == 0
    assert not own.keys() & {"stop", "structured_outputs", "stop_token_ids"}

    beams = {"use_beam_search": True, "n": 2}
    assert forwarded({}, defaults=beams).items() >= beams.items()
    for field in ({"temperature": 1}, {"stream": True}, {"n": 1}):
        assert "use_beam_search" not in forwarded(field, defaults=beams)


def test_requests_share_prefixes_only_if_they_have_one_owner():
    owners = [{"user": "a"}, {"user": "b"}, {"cache_salt": "a"}, {"user": "a", "prompt_cache_key": "k"}, {}]
    salts = [forwarded(owner)["cache_salt"] for owner in owners]
    assert len(set(salts)) == len(owners)
    assert forwarded({"user": "a"})["cache_salt"] == salts[0]
    assert forwarded({"cache_salt": ""})["cache_salt"] is None
