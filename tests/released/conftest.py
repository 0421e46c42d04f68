import pytest

from tests.released.golden import only, unpack


@pytest.fixture
def golden(tmp_path):
    """The release's artifacts, in a copy that the test may change."""
    return unpack(tmp_path / "golden")


@pytest.fixture
def finished(golden):
    return only(golden / "finished/runs")
