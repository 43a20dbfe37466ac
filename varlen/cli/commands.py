"""Each command calls one public function and prints its result. A docstring here is the command's help.

A command imports what it needs when it runs, so that `--help` and `recipes` do not wait for torch.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import varlen
from varlen.cli import batches, reports
from varlen.cli.terminal import Terminal, working
from varlen.errors import NotWrittenWarning, VarlenError, brief
from varlen.inspection.visible import visible
from varlen.recipe.shipped import shipped_names, shipped_text

if TYPE_CHECKING:
    from varlen.inspection.show.showing import View

_FILE_FLAGS = ("columns", "rows", "quoted", "dtype", "separator")


@contextlib.contextmanager
def _writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VarlenError(f"{path} cannot be written ({error.strerror}). Choose another place") from None


def _data(arguments: Namespace) -> object:
    """DATA with its flags. Call it before the recipe is loaded: a module may register kinds and policies."""
    from varlen.inspection.data import FileSpec, imported

    data = imported(arguments.data)
    options = {name: value for name in _FILE_FLAGS if (value := getattr(arguments, name)) is not None}
    if data is arguments.data:
        return FileSpec(data, options)
    if options:
        raise VarlenError(f"--{next(iter(options))} is for data files, and DATA is a Python data set. Leave it out")
    return data


def _functions(arguments: Namespace) -> dict[str, Any]:
    """What --transforms and --augment name."""
    from varlen.inspection.data import imported

    named = {name: imported(given) for name in ("transforms", "augment") if (given := getattr(arguments, name))}
    for name, functions in named.items():
        if not isinstance(functions, Mapping):
            raise VarlenError(f"--{name}: found {brief(functions)}; expected module:name of a dict of functions")
    return named


def suggest(arguments: Namespace) -> int:
    """Show the data's lengths and what each policy costs, and write a recipe."""
    output = arguments.output
    if output and os.path.lexists(output) and not arguments.force:
        raise VarlenError(f"{output} exists. Choose another name, or add --force to overwrite it")
    terminal = Terminal("" if output or sys.stdout.isatty() else "# ")
    with working("Reading") as progress:
        options = {"tokenizer": arguments.tokenizer, "root": arguments.root, "progress": progress}
        suggestion = varlen.suggest(_data(arguments), ignore=arguments.ignore, **options)
    reports.print_suggestion(terminal, suggestion)
    if output:
        with _writing(output), open(output, "w" if arguments.force else "x", encoding="utf-8") as file:
            file.write(suggestion.text)
        terminal.say(f"Wrote {output}. Read its comments, then run varlen check on it.")
    else:
        print(suggestion.text, end="")
    for doubt in suggestion.doubts:
        print(f"varlen: the data is not fully understood: {visible(doubt)}", file=sys.stderr)
    return int(bool(suggestion.doubts))


def check(arguments: Namespace) -> int:
    """Run all the data through a recipe, and report what would go wrong in training."""
    from varlen.inspection.check.checking import ABOUT_A_KEY

    terminal = None if arguments.json else Terminal()
    with working("Checking") as progress:
        data, options = _data(arguments), {**_functions(arguments), "root": arguments.root, "ignore": arguments.ignore}
        warnings.filterwarnings("ignore", ABOUT_A_KEY)  # `check` gives them again, as findings
        recipe = varlen.load_recipe(arguments.recipe, arguments.overrides)
        report = varlen.check(recipe, data, spawn=arguments.spawn, progress=progress, **options)
    if terminal:
        reports.print_report(terminal, report)
    else:
        print(json.dumps(report.to_dict(), indent=2))
    return 0 if report.ok else 1


def measure(arguments: Namespace) -> int:
    """Measure and tokenize all the data ahead of a run, and keep the result in a cache."""
    from varlen.inspection.data import Data

    terminal, cache = Terminal(), arguments.cache
    with working("Opening"):
        given = _data(arguments)
        recipe = varlen.load_recipe(arguments.recipe, arguments.overrides)
        dataset = Data(given, recipe).dataset
    if cache and not (cache.endswith(".npz") or os.path.isfile(os.path.expanduser(cache))):
        with _writing(cache):
            Path(cache).expanduser().mkdir(parents=True, exist_ok=True)
    with working(None), warnings.catch_warnings():
        warnings.simplefilter("error", NotWrittenWarning)  # here, writing the cache is the whole job
        options = {"root": arguments.root, "train": arguments.train, "num_workers": arguments.workers}
        try:
            lengths = varlen.measure(recipe, dataset, cache=cache, **options)
        except NotWrittenWarning as warning:
            raise VarlenError(str(warning)) from None
    reports.print_lengths(terminal, lengths)
    if cache:
        terminal.say(f"The cache is in {cache}. Pass cache={cache!r} to build_loader.")
    return 0


def show(arguments: Namespace) -> int:
    """Show one batch: its tokens and targets, and what is padding and what was cut."""
    terminal = Terminal()
    with working("Reading"):
        data, options = _data(arguments), {**_functions(arguments), "root": arguments.root}
        recipe = varlen.load_recipe(arguments.recipe, arguments.overrides)
        view = varlen.show(recipe, data, samples=arguments.samples, start=arguments.start, **options)
    batches.print_batch(terminal, view)
    batches.print_tokens(terminal, view, whole=arguments.all)
    return _plot(terminal, view, arguments.plot)


def _plot(terminal: Terminal, view: View, path: str | None) -> int:
    if path:
        with _writing(path):
            view.plot(path)
        terminal.say(f"Wrote {path}.")
    return 0


def demo(arguments: Namespace) -> int:
    """Batch generated text, audio files and volumes through a shipped recipe."""
    from varlen.cli.demo_data import write_clinic

    recipe, terminal = varlen.load_recipe("clinic", arguments.overrides), Terminal()
    with tempfile.TemporaryDirectory() as folder, working("Generating"):
        manifest = write_clinic(Path(folder), varlen.load_recipe("clinic"))
        view = varlen.show(recipe, manifest)
        report = varlen.check(recipe, manifest, spawn=False)
    terminal.say(f"{report.samples} generated samples (made-up reports, tones in WAV files, NIfTI phantoms)", "bold")
    terminal.say("through the shipped recipe clinic. To read it: varlen recipes clinic")
    terminal.say()
    batches.print_batch(terminal, view)
    reports.print_report(terminal, report)
    return _plot(terminal, view, arguments.plot) or int(not report.ok)


def recipes(arguments: Namespace) -> int:
    """List the shipped recipes, or print one."""
    if arguments.name:
        print(shipped_text(arguments.name), end="")
        return 0
    width = max(map(len, shipped_names()))
    for name in shipped_names():
        opening = shipped_text(name).partition("\n")[0]
        print(f"{name:<{width}}  {opening.lstrip('# ') if opening.startswith('#') else ''}".rstrip())
    return 0


def schema(arguments: Namespace) -> int:
    """Print the JSON Schema of recipes, for completion in editors."""
    print(json.dumps(varlen.recipe_schema(), indent=2))
    return 0
