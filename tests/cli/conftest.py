import json
import sys
from typing import NamedTuple

import pytest

from varlen.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def varlen(tmp_path, monkeypatch, capsys):
    """Runs the command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        code = main(list(map(str, arguments)))
        return Result(code, *capsys.readouterr())

    return run


@pytest.fixture
def write(tmp_path):
    """Saves rows as JSON Lines, a dict as a recipe, or text as it is."""

    def save(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.write_text(json.dumps(content) if isinstance(content, dict) else content, encoding="utf-8")
        return path

    return save
