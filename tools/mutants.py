"""Show that the tests can fail: run mutmut over policies, layout and batch planning, and print the survivors.

python -m tools.mutants [FOLDER] [NAME ...]

FOLDER holds the mutated copy and the results, so a second run tries only what has changed, or the mutants
whose names match, such as 'varlen.layout.*'. Only the quick tests that start no process are used.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
PLANNING = ["bands", "batches", "buckets", "budget", "dealing", "forming", "packing", "planner", "runs"]
CONFIG = {
    "source_paths": ["varlen"],
    "only_mutate": ["varlen/policies/*", "varlen/layout/*", *(f"varlen/batching/{name}.py" for name in PLANNING)],
    "also_copy": ["recipes"],
    "pytest_add_cli_args": ["-p", "no:xdist", "-p", "no:cacheprovider", "-W", "ignore"],
    "pytest_add_cli_args_test_selection": [
        *(f"tests/core/test_{name}.py" for name in ("batch", "known_faults", "layout", "policies", "samples")),
        *(f"tests/language/test_{name}.py" for name in ("masks", "prompts")),
        *(f"tests/batching/test_{name}.py" for name in ("batches", "buckets", "dealing", "packing", "runs")),
        *(f"tests/batching/test_{name}.py" for name in ("max_padding", "sampler", "state")),
        "tests/recipe/test_invalid.py",
    ],
    "timeout_multiplier": 4.0,
}
# mutmut passes over decorated functions, so in the copy a policy is registered by a plain call.
REGISTERED = re.compile(r"^@(register_policy\(.*\))\ndef (\w+)((?s:.*))", re.MULTILINE)
SURVIVED = {0: "survived", 33: "no test", 5: "no test", None: "not run"}


def main(folder=ROOT / "mutants", *names):
    folder = Path(folder)
    for name in ("varlen", "recipes", "tests"):
        shutil.copytree(ROOT / name, folder / name, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    for path in (folder / "varlen/policies").glob("*.py"):
        if (text := REGISTERED.sub(r"def \2\3\n\n\1(\2)\n", path.read_text())) != path.read_text():
            path.write_text(text)
    settings = "".join(f"{key} = {json.dumps(value)}\n" for key, value in CONFIG.items())
    (folder / "pyproject.toml").write_text(f"{(ROOT / 'pyproject.toml').read_text()}\n[tool.mutmut]\n{settings}")
    mutmut = [sys.executable, "-m", "mutmut"]
    subprocess.run([*mutmut, "run", *names], cwd=folder, env={**os.environ, "OMP_NUM_THREADS": "1"}, check=True)

    fates = {
        name: SURVIVED.get(code, "killed")
        for meta in sorted((folder / "mutants/varlen").rglob("*.meta"))
        for name, code in json.loads(meta.read_text())["exit_code_by_key"].items()
    }
    print(*(f"{fate}: {name}" for name, fate in fates.items() if fate != "killed"), sep="\n")
    counts = Counter(fates.values())
    print(f"{dict(counts)}: {counts['killed'] / len(fates):.1%} of {len(fates)} died. `mutmut show NAME` shows one")
    return counts["killed"] < 0.9 * len(fates)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
