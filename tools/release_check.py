"""Try the committed project as users will get it, in new environments outside the checkout.

python -m tools.release_check [wheel] [git] [core] [lowest] [newest] [--oldest PYTHON] [--newest PYTHON]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
UV = [sys.executable, "-m", "uv"]
LOAD_ALL = """
import importlib.resources, subprocess, sys, varlen
assert "site-packages" in varlen.__file__ and (importlib.resources.files("varlen") / "py.typed").is_file()
listing = subprocess.run([sys.executable, "-m", "varlen", "recipes"], capture_output=True, text=True, check=True)
for name in sys.argv[1:]:
    assert varlen.load_recipe(name).fields and name in listing.stdout
"""
CORE_ALONE = """
import numpy as np, varlen
recipe = {"fields": {"ids": {"kind": "text"}, "rows": {"kind": "array"}}, "batching": {"batch_size": 2}}
[batch] = varlen.build_loader(recipe, [([1, 2], np.ones((3, 2))), ([3], np.ones((1, 2)))], num_workers=1)
assert batch["rows"].shape == (2, 3, 2)
open("scan.nii", "wb").close()
for extra, attempt in {
    "text": lambda: varlen.build_collator("tagging"),
    "audio": lambda: varlen.build_collator("spoken_digits"),
    "image": lambda: varlen.build_collator("ct_series")(["scan.nii"]),
    "testing": lambda: varlen.testing.samples("logs"),
}.items():
    try:
        attempt()
    except varlen.VarlenError as error:
        assert f"varlen[{extra}]" in str(error), error
    else:
        raise SystemExit(f"{extra} worked without its extra")
"""


def run(*command, cwd):
    subprocess.run(list(map(str, command)), cwd=cwd, check=True)


def environment(folder, python, *requirements):
    run(*UV, "venv", "--quiet", "--python", python, folder, cwd=folder.parent)
    run(*UV, "pip", "install", "--quiet", "--python", folder, *requirements, cwd=folder.parent)
    report = "import sys, torch, numpy; print(sys.version.split()[0], torch.__version__, numpy.__version__)"
    run(folder / "bin/python", "-c", report, cwd=folder)
    return folder / "bin/python"


def check(name, work, options):
    [wheel] = (work / "dist").glob("*.whl")
    folder, recipes = work / name, [path.stem for path in (work / "clone/recipes").glob("*.yaml")]
    if name in ("lowest", "newest"):
        resolution = "lowest-direct" if name == "lowest" else "highest"
        given = sys.executable if name == "lowest" else options.newest  # the trainers need a later Python than varlen
        python = environment(folder, given, "--resolution", resolution, "--editable", f"{work / 'clone'}[dev]")
        run(python, "-m", "pytest", "-q", "-n", "2", "--dist", "loadfile", cwd=work / "clone")
        return
    source = {"wheel": f"{wheel}[all]", "git": f"varlen[all] @ git+{ROOT.as_uri()}", "core": wheel}[name]
    python = environment(folder, sys.executable if name == "git" else options.oldest, source)
    run(python, "-c", LOAD_ALL, *recipes, cwd=folder)
    run(*([python, "-c", CORE_ALONE] if name == "core" else [folder / "bin/varlen", "demo"]), cwd=folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="*", default=["wheel", "git", "core", "lowest", "newest"])
    parser.add_argument("--oldest", default="3.10", help="the Python for the wheel and the core")
    parser.add_argument("--newest", default="3", help="the Python for the highest versions")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        run("git", "clone", "--quiet", ROOT, "clone", cwd=work)
        run(*UV, "build", "--quiet", "--out-dir", "dist", "clone", cwd=work)  # the wheel comes from the sdist
        for name in options.checks:
            print(f"== {name}", flush=True)
            check(name, work, options)
    print("all checks passed")


if __name__ == "__main__":
    main()
