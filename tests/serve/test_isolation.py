"""One client learns nothing of another's prompts, and a web page cannot use a server that has no key."""

import os

import pytest
import requests

from pipeline.config.schema import ServeSettings
from pipeline.guard.access import OriginGuard
from tests import servers
from tests.runtime.test_prefixes import ids_of

OWNER_FIELDS = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")


@pytest.fixture(scope="module")
def server(llama, tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("isolation"), servers.environment(tmp_path_factory)
    with servers.serving(llama.override, "serve.allowed_hosts=llm.test", folder=folder, env=env) as running:
        yield running


def cached(server, prompt, **who):
    answer = server.post("/v1/completions", prompt=prompt, max_tokens=1, **who)
    return answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("field", OWNER_FIELDS)
def test_a_prefix_is_reused_only_by_its_owner(server, field):
    secret = ids_of(70, seed=OWNER_FIELDS.index(field))
    assert cached(server, secret, **{field: "one"}) == 0
    assert cached(server, secret, **{field: "another"}) == 0
    assert cached(server, secret) == 0
    assert cached(server, secret, **{field: "one"}) == 69


def test_anonymous_clients_share_only_whole_blocks(server):
    secret = ids_of(80, seed=10)
    cached(server, secret)
    guesses = {right: [*secret[:right], *[0] * (80 - right)] for right in (6, 31, 32, 33, 63, 64, 80)}
    told = {right: cached(server, guess) for right, guess in guesses.items()}
    assert told == {6: 0, 31: 0, 32: 32, 33: 32, 63: 32, 64: 64, 80: 64}
    assert cached(server, secret, user="someone") == 0


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "LLM.test", "Origin": "https://llm.test"}, 200),
        ({"Origin": "http://localhost:3000"}, 200),
        ({"Host": "site.example"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "https://site.example", "Content-Type": "text/plain"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_a_foreign_host_or_origin_is_refused(server, headers, status):
    assert server.post("/v1/completions", headers, prompt="a", max_tokens=1).status_code == status
    assert requests.get(f"{server.root}/metrics", headers=headers, timeout=60).status_code == status


def test_an_open_server_takes_any_address_as_host_but_not_as_origin():
    guard = OriginGuard(ServeSettings(host="0.0.0.0", allow_unauthenticated=True))
    assert guard.find_foreign_header("192.0.2.7:8000", None) is None
    assert guard.find_foreign_header("site.example", None) == "Host"
    assert guard.find_foreign_header("192.0.2.7:8000", "http://192.0.2.8") == "Origin"


@pytest.mark.long
def test_a_server_with_a_key_takes_any_host(llama):
    with servers.serving(llama.override, env=os.environ | {"PIPELINE_API_KEY": "k"}) as server:
        headers = {"Host": "site.example", "Authorization": "Bearer k"}
        assert server.post("/v1/completions", headers, prompt="a", max_tokens=1).status_code == 200
