"""Rules for the source that no linter has."""

import ast
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_two_classes_share_a_name():
    files = [*ROOT.glob("tracekit/**/*.py"), *ROOT.glob("adapters/**/*.py")]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert names["Trace"] == 1
    assert [name for name, count in names.items() if count > 1] == []
