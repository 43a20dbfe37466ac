"""Habits of the source that no linter checks."""

import ast
import collections
import re
from pathlib import Path

import varlen

NODES = [
    (path, node)
    for path in Path(varlen.__file__).parent.rglob("*.py")
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
]


def test_no_two_classes_share_a_name():
    """Each kind's nested `Options` aside."""
    names = collections.Counter(node.name for _, node in NODES if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == ["Options"]


def test_at_most_a_tenth_of_all_signatures_have_any():
    functions = [node for _, node in NODES if isinstance(node, ast.FunctionDef)]
    signatures = [ast.unparse(node.args) + " " + ast.unparse(node.returns) for node in functions]
    assert sum(bool(re.search(r"\bAny\b", signature)) for signature in signatures) <= len(signatures) / 10
