"""A name means one thing throughout the package."""

import ast
from collections import defaultdict

from tests.conftest import ROOT


def test_no_two_classes_share_a_name():
    modules_by_name = defaultdict(list)
    for module in sorted(ROOT.glob("pipeline/**/*.py")):
        for node in ast.walk(ast.parse(module.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ClassDef):
                modules_by_name[node.name.lstrip("_")].append(str(module.relative_to(ROOT)))

    assert "Plan" in modules_by_name
    assert {name: modules for name, modules in modules_by_name.items() if len(modules) > 1} == {}
