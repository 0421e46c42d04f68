import pytest

from tests.released.golden import RELEASES, only, unpack


@pytest.fixture(
    scope="module", params=[RELEASES[0], *(pytest.param(each, marks=pytest.mark.long) for each in RELEASES[1:])]
)
def release(request):
    """The oldest is the likeliest to break, so its cases are the quick ones."""
    return request.param


@pytest.fixture
def golden(tmp_path, release):
    """The release's artifacts, in a copy that the test may change."""
    return unpack(tmp_path / "golden", release)


@pytest.fixture
def finished(golden):
    return only(golden / "finished/runs")
