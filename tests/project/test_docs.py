"""The manual's examples run, its links and anchors lead somewhere, and its recipe reference is whole."""

import dataclasses
import re
import shlex
import sys
import types
from pathlib import Path
from typing import get_args

import pytest
import yaml

import varlen
import varlen.kinds
from tests.helpers import import_monai
from varlen.cli import main
from varlen.errors import REASONS
from varlen.recipe import schema
from varlen.recipe.keys import Each
from varlen.recipe.options import options
from varlen.recipe.parsing import field_options
from varlen.recipe.registry import KINDS
from varlen.recipe.shipped import shipped_names

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
REFERENCE = [ROOT / "docs/recipes.md", *sorted((ROOT / "docs/reference").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)
BUILT_IN = [name for name, kind in KINDS.items() if kind.__module__.startswith("varlen.")]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


@each_page
@pytest.mark.usefixtures("fresh_check_worker")
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    """Blocks run in order, in one module.

    An `output` block is all that the block before it printed. A `console` block has commands, and some of their lines.
    """
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType(f"page_{page.stem.replace('-', '_')}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        printed = capsys.readouterr().out
        if language == "output":
            assert printed == code
        elif language == "python":
            if "from monai" in code:
                import_monai()
            exec(compile(code, str(page), "exec"), vars(module))
        elif language == "yaml":
            named = re.match(r"# (\S+\.yaml)\b", code)
            path = Path(named[1] if named else "unnamed.yaml")
            path.write_text(code, encoding="utf-8")
            varlen.load_recipe(path)
        elif language == "console":
            for command in re.findall(r"^\$ varlen (.*)", code, re.MULTILINE):
                assert main(shlex.split(command, comments=True)) == 0, command
            shown = {line for line in code.splitlines() if not line.startswith("$ ")}
            assert shown <= {line.rstrip() for line in capsys.readouterr().out.splitlines()}


def test_the_tutorial_shows_the_recipe_that_is_suggested(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = dict(reversed(BLOCK.findall((ROOT / "docs/tutorial.md").read_text(encoding="utf-8"))))  # the first of each
    exec(blocks["python"], {})
    assert varlen.suggest("train.jsonl").recipe.to_dict() == yaml.safe_load(blocks["text"])


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """The anchors that GitHub makes of a page's headings. A heading that comes again gets -1, -2 and so on."""
    slugs = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in HEADING.findall(prose(page))]
    return {f"{slug}-{earlier}" if (earlier := slugs[:at].count(slug)) else slug for at, slug in enumerate(slugs)}


def broken_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    assert list(broken_links(page)) == []


def test_a_broken_link_is_noticed(tmp_path):
    links = ["#a-models-keys", "a.md#a-models-keys-1", "#a-comment", "a.md#keys", "b.md"]
    page = tmp_path / "a.md"
    page.write_text("## A model's `keys`\n" * 2 + "```sh\n# a comment\n```\n" + "".join(f"[x]({to})" for to in links))
    assert list(broken_links(page)) == links[2:]


def test_the_readme_links_every_example_and_the_index_every_page():
    for index, files in ((PAGES[0], ROOT.glob("examples/*.py")), (ROOT / "docs/index.md", PAGES[1:])):
        links = [file.relative_to(index.parent).as_posix() for file in files if file != index]
        assert [link for link in links if f"]({link})" not in prose(index)] == []


def dotted_keys(cls, prefix=""):
    """Every key that a recipe may write, with its option; a field's keys stand without `fields.NAME.`."""
    known = options(cls)
    if cls is schema.Field:
        known = {key: option for name in BUILT_IN for key, option in field_options(KINDS[name]).items()}
    for key, option in known.items():
        yield prefix + key, option
        for inner in sections(option.hint):
            yield from dotted_keys(inner, "" if inner is schema.Field else f"{prefix}{key}.")


def sections(hint):
    if hint is Each:  # it stands for a key, wherever there is one
        return []
    return [hint] if dataclasses.is_dataclass(hint) else [inner for each in get_args(hint) for inner in sections(each)]


def test_the_recipe_reference_is_the_schema():
    text = "\n".join(page.read_text(encoding="utf-8") for page in REFERENCE)
    reference = "".join(re.findall(r"^\| Key \| Default \| Meaning \|\n(?:\|.*\n)+", text, re.MULTILINE))
    documented = dict(re.findall(r"^\| `([\w.]+)` \| (.*?) ?\|", reference, re.MULTILINE))
    keys = dict(dotted_keys(schema.Recipe))
    assert set(documented) == {key for key, option in keys.items() if not dataclasses.is_dataclass(option.default)}
    for key, default in documented.items():
        if isinstance(keys[key].default, bool | int | float | str) and keys[key].default != "":
            assert default.strip("`") == str(keys[key].default).lower().removesuffix(".0"), key
    for name in (*schema.Extra.__args__, *schema.Dtype.__args__):
        assert f"`{name}`" in text, name
    assert all(f"`{reason}`" in text + (ROOT / "docs/batches.md").read_text(encoding="utf-8") for reason in REASONS[1:])


def test_the_shipped_recipes_read_the_keys_that_the_reference_says():
    table = (ROOT / "docs/reference/shipped.md").read_text(encoding="utf-8")
    documented = {}
    for names, keys in re.findall(r"^\| (`.*) \| (.*) \|", table, re.MULTILINE):
        documented |= {name: set(re.findall(r"`([a-z]\w*)`", keys)) for name in re.findall(r"`(\w+)`", names)}
    assert set(documented) == set(shipped_names())
    for name, keys in documented.items():
        read, required = set(), set()
        for field in varlen.load_recipe(name).fields.values():
            for value in field.inputs:
                columns = {path.partition(".")[0] for path in value.keys}
                read |= columns
                required |= set() if value.optional else columns - set(getattr(value.key, "also", ()))
        assert required <= keys <= read, name
