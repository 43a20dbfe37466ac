"""Show that the tests can fail: try mutmut's mutants of policies, layout and batch planning, and list the survivors.

python -m tools.mutants [PART OF A PATH]

mutmut's own runner starts pytest for each mutant, which takes hours here. This runs the tests once, noting the lines
that each one reaches and the cases that the main property draws. For each mutant it then forks, swaps in the mutated
function, and repeats what reached its line, for a few seconds at most: a limit that can only lower the score.
Deaths are kept in mutants/, so that a second run tries only what survived or has changed.
"""

import ast
import hashlib
import importlib
import itertools
import os
import random
import re
import resource
import signal
import sys
import time
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
from _pytest.runner import runtestprotocol
from mutmut.mutation.file_mutation import mutate_file_contents

import varlen
from varlen.collate import bulk
from varlen.layout.place import place
from varlen.testing import check_batch

ROOT = Path(__file__).parents[1]
PLANNING = ["bands", "batches", "buckets", "budget", "dealing", "forming", "packing", "planner", "runs"]
SOURCES = [*sorted(ROOT.glob("varlen/policies/*.py")), *sorted(ROOT.glob("varlen/layout/*.py"))]
SOURCES += [ROOT / f"varlen/batching/{name}.py" for name in PLANNING]
TESTS = [  # those that start no process
    *(
        f"core/test_{name}.py"
        for name in ("batch", "edges", "known_faults", "layout", "messages", "policies", "samples")
    ),
    *(f"language/test_{name}.py" for name in ("masks", "prompts")),
    *(f"batching/test_{name}.py" for name in ("batches", "buckets", "dealing", "packing", "runs")),
    *(f"batching/test_{name}.py" for name in ("max_padding", "planner", "sampler", "state")),
    "recipe/test_invalid.py",
    "properties/test_batches.py",
]
SECONDS = 4
CONTROL = "unchanged"  # one function of each file is swapped in as it is, and must survive
DEATHS = ROOT / "mutants/deaths.txt"


class Mutant(NamedTuple):
    path: Path
    owners: list[str]  # the class, if any, and the function
    function: ast.FunctionDef
    lines: range  # of the statement that is changed
    change: str

    @property
    def key(self):
        return hashlib.sha256(f"{self.path.name}{self.owners}{ast.dump(self.function)}".encode()).hexdigest()[:16]

    def install(self):
        module = importlib.import_module(".".join(self.path.relative_to(ROOT).with_suffix("").parts))
        target = module
        for name in self.owners:
            target = vars(target)[name]
        target = getattr(target, "fget", getattr(target, "__func__", target))
        made = {}
        exec(f"from __future__ import annotations\n{ast.unparse(self.function)}", vars(module), made)
        for attribute in ("__code__", "__defaults__", "__kwdefaults__"):
            setattr(target, attribute, getattr(made["mutant"], attribute))


def mutants_of(path):
    # mutmut passes over decorated functions, so it does not get to see these decorators.
    source = re.sub(r"^( *)@(property|register_policy|functools)", r"\1#", path.read_text(), flags=re.MULTILINE)
    mutated = mutate_file_contents(str(path), source)
    functions = {node.name: node for node in ast.walk(ast.parse(mutated.code)) if isinstance(node, ast.FunctionDef)}
    statements = [
        range(node.lineno, node.end_lineno + 1) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)
    ]
    for name in mutated.mutant_names:
        base = name.rpartition("__mutmut_")[0]
        function, original = functions[name], functions[f"{base}__mutmut_orig"]
        function.name = original.name = "mutant"
        function.decorator_list = original.decorator_list = []
        before = set(ast.unparse(original).splitlines())
        change = "; ".join(each.strip() for each in ast.unparse(function).splitlines() if each not in before)
        line = mutated.source_span_by_mutant_name[name].start_line
        lines = min((each for each in statements if line in each), key=len)
        mutant = Mutant(path, base.split("ǁ")[1:] or [base[2:]], function, lines, change or "(a line less)")
        if name == mutated.mutant_names[-1]:
            yield mutant._replace(function=original, change=CONTROL)
        yield mutant


def passes(item):
    return not any(report.failed for report in runtestprotocol(item, log=False, nextitem=None))


def holds(recipe, options, batches):
    collate = varlen.build_collator(recipe, **options)
    for samples in batches:
        check_batch(recipe, samples, collate(samples), **options)
    return True


def forget():
    """Empty the caches, so that the code which fills them runs."""
    for clear in (place._ramp_windows.cache_clear, bulk._pad_views.cache_clear, bulk._INTEGERS.clear):
        clear()


def traced(trial):
    """The seconds that a trial takes without a mutant, and the lines that it reaches."""
    lines, files = set(), set(map(str, SOURCES))

    def trace(frame, event, argument):
        lines.add((frame.f_code.co_filename, frame.f_lineno))
        return trace

    forget()
    start = time.process_time()
    sys.settrace(lambda frame, *rest: trace if frame.f_code.co_filename in files else None)
    passed = trial()
    sys.settrace(None)
    if not passed:
        raise SystemExit(f"{trial} fails without a mutant")
    return time.process_time() - start, lines


def dies(mutant, trials):
    """In a child process. A mutant that hangs, or takes all memory, dies too."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, SECONDS + 6)
    resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))
    end = time.process_time() + SECONDS
    mutant.install()
    forget()
    try:
        return not all(trial() for trial in itertools.takewhile(lambda _: time.process_time() < end, trials))
    except Exception:
        return True


class Runner:
    def __init__(self, mutants):
        self.mutants, self.survivors = mutants, []

    def pytest_runtestloop(self, session):
        from tests.properties import tally

        cases = defaultdict(list)
        tally.check_batch = lambda recipe, samples, _, **options: cases[id(recipe)].append((recipe, options, samples))
        properties = [item for item in session.items if "properties" in item.nodeid]
        if session.testsfailed or not all(map(passes, properties)):
            raise SystemExit("the tests fail without a mutant")
        units = [partial(passes, item) for item in session.items if item not in properties]
        drawn = [partial(holds, *case[0][:2], [each[2] for each in case[:3]]) for case in cases.values()]
        groups = [
            sorted(((*traced(trial), trial) for trial in trials), key=lambda each: each[0]) for trials in (units, drawn)
        ]
        random.Random(0).shuffle(groups[1])
        running = {}
        for mutant in self.mutants:
            lines = {(str(mutant.path), line) for line in mutant.lines}
            reaching = [[trial for _, reached, trial in group if not lines.isdisjoint(reached)] for group in groups]
            if len(running) >= os.cpu_count():
                self.reap(running)
            if not (child := os.fork()):
                try:
                    os._exit(dies(mutant, filter(None, itertools.chain(*itertools.zip_longest(*reaching)))))
                finally:
                    os._exit(0)  # a mutant that cannot be installed has not been killed
            running[child] = mutant
        while running:
            self.reap(running)
        return True

    def reap(self, running):
        child, status = os.wait()
        mutant = running.pop(child, None)
        if mutant and mutant.change is CONTROL:
            if status:
                raise SystemExit(f"the tests fail for {mutant.owners} unchanged, so deaths would prove nothing")
        elif mutant and status:
            with DEATHS.open("a") as file:
                print(mutant.key, file=file)
        elif mutant:
            self.survivors.append(mutant)


def main(part=""):
    DEATHS.parent.mkdir(exist_ok=True)
    dead = set(DEATHS.read_text().split()) if DEATHS.exists() else set()
    mutants = [mutant for path in SOURCES if part in str(path) for mutant in mutants_of(path)]
    runner = Runner([mutant for mutant in mutants if mutant.key not in dead])
    options = ["-q", "-p", "no:xdist", "-p", "no:cacheprovider", "--tb=no", "--timeout=0", "-W", "ignore"]
    if pytest.main([*options, *(str(ROOT / "tests" / name) for name in TESTS)], plugins=[runner]):
        return "the run did not finish"
    mutants = [mutant for mutant in mutants if mutant.change is not CONTROL]
    for mutant in sorted(runner.survivors, key=lambda each: (each.path, each.lines.start)):
        print(f"{mutant.path.relative_to(ROOT)}:{mutant.lines.start}: {mutant.change}")
    totals, left = (Counter(each.path.parent.name for each in group) for group in (mutants, runner.survivors))
    for folder, total in (*totals.items(), ("all", len(mutants))):
        killed = total - left.get(folder, len(runner.survivors) * (folder == "all"))
        print(f"{folder}: {killed} of {total} mutants died, {killed / total:.1%}")
    return len(runner.survivors) > 0.1 * len(mutants)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
