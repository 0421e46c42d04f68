"""A server whose disk fills up goes on answering, and stops cleanly."""

from contextlib import suppress
from pathlib import Path

import pytest

from tests import servers
from tests.store.test_store import small_disk


@pytest.mark.slow
def test_a_full_disk_costs_only_the_log_and_the_record(llama):
    with (
        small_disk("disk", 1024),
        servers.serving(llama.override, "output_dir=disk/outputs", "cache_dir=cache") as server,
    ):
        with suppress(OSError):
            Path("disk/filler").write_bytes(bytes(2**20))
        statuses = {server.post("/v1/completions", prompt="a", max_tokens=1).status_code for _ in range(40)}
        assert statuses == {200}
    assert server.driver.returncode == 0
    assert server.said.count("access.log is losing lines") == 1
