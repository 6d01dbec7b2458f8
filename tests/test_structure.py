"""Rules for the source that import-linter can't check."""

import ast
from collections import defaultdict

from jobs import ROOT


def test_each_class_name_has_one_meaning():
    homes = defaultdict(list)
    for path in (ROOT / "hpcparallel").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(str(path.relative_to(ROOT)))
    assert "ShardedTensor" in homes
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
