from pathlib import Path

import pytest

import pipeline
from pipeline.store import digests
from pipeline.store.cache import DamagedArtifact, verify_artifact


def test_weights_that_an_engine_links_to_are_read_once_and_still_checked(llama, monkeypatch):
    read, file_digest = [], digests.file_digest
    monkeypatch.setattr(digests, "file_digest", lambda path: read.append(path.name) or file_digest(path))

    run = pipeline.run([f"model={llama.path}", "backend=torch", "hardware=cpu"], until="build")

    assert [name for name in read if name.endswith(".safetensors")] == ["rank0.safetensors"]
    engine = Path(run.stages["build"].path)
    verify_artifact(engine)
    with (engine / "rank0" / "weights.safetensors").open("r+b") as weights:
        weights.seek(-4, 2)
        weights.write(b"flip")
    with pytest.raises(DamagedArtifact):
        verify_artifact(engine)
