"""A request's edits to its logits."""

import subprocess
import sys

FIRST_REQUEST = """
import sys
from pipeline.runtime.edits import LogitEditor
from pipeline.spec.work import GenerateRequest, Generation

loaded = set(sys.modules)
editor = LogitEditor(GenerateRequest((5, 3, 5), Generation(repetition_penalty=1.2)), (), None)
print(sorted(editor.edits(0)[0].seen.tolist()), sorted(sys.modules.keys() - loaded))
"""


def test_a_ranks_first_request_sees_each_token_once_and_waits_for_no_import():
    printed = subprocess.check_output([sys.executable, "-c", FIRST_REQUEST], text=True)
    assert printed.strip() == "[3, 5] []"
