"""Records a sampled run of 3ceb6e6, the last release with the first sampler: `python -m tests.released.make_sampled`.

Every run among make_golden.py's artifacts is greedy. This one uses their model and recipe, and is unpacked over them.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.released.golden import MADE_IN, SAMPLED, unpack
from tests.released.make_golden import HERE, USUAL, pack

RELEASE = "3ceb6e6"


def main():
    MADE_IN.mkdir()
    try:
        unpack(MADE_IN, RELEASE)
        with TemporaryDirectory() as source:
            code = subprocess.run(["git", "archive", RELEASE], cwd=HERE.parents[1], stdout=subprocess.PIPE, check=True)
            subprocess.run(["tar", "-x"], cwd=source, input=code.stdout, check=True)
            words = [USUAL, "generation.temperature=5", "evaluate.speed=false", f"output_dir={MADE_IN}/sampled"]
            env = os.environ | {"PYTHONPATH": source, "HF_HUB_OFFLINE": "1"}
            subprocess.run([sys.executable, "-P", "-m", "pipeline", *words], cwd=MADE_IN, env=env, check=True)
        for path in set(MADE_IN.iterdir()) - {MADE_IN / "sampled"}:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        Path(HERE, RELEASE, SAMPLED).write_bytes(pack())
    finally:
        shutil.rmtree(MADE_IN)


if __name__ == "__main__":
    main()
