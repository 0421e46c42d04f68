"""Changing one setting either changes an artifact's key or leaves its bytes the same."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given

import pipeline
from pipeline.config.keys import KEYS
from tests.planning.test_any_config import files as files
from tests.planning.test_any_config import overrides, planned
from tests.properties import seeded


def built(asked):
    """Each artifact's key and bytes, made in a cache of its own."""
    with tempfile.TemporaryDirectory() as cache:
        stages = pipeline.run([*asked, f"cache_dir={cache}"], until="build").stages
        folders = {stage.key: Path(stage.path) for stage in stages.values() if stage.path}
        return {
            key: {f.relative_to(at): f.read_bytes() for f in at.rglob("*.*") if f.name != "manifest.json"}
            for key, at in folders.items()
        }


@pytest.mark.parametrize("base", [[], ["dtype=int4", "parallel=tp2"]])
@pytest.mark.long
def test_one_setting_changes_an_artifacts_key_or_leaves_its_contents_alone(llama, files, base):
    contents, compared = built([llama.override, *base]), []

    @seeded(16)
    @given(overrides("dtype.", "limits.", "model.", "backend.", "hardware.") | overrides(*KEYS.keys() - _ELSEWHERE))
    def check(change):
        plan = planned(asked := [llama.override, *base, change])
        if plan and plan.stages["convert"].key in contents and not plan.device.is_gpu:
            for key, made in built(asked).items():
                compared.append(key in contents)
                assert contents.setdefault(key, made) == made

    check()
    assert sum(compared) > 10


# Another machine, another cache, a slow look-up, and the developer's own tracker.
_ELSEWHERE = {"launch.name", "cache_dir", "evaluate.tasks", "track.name"}
