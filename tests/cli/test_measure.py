import pytest

from varlen import DataFile, build_loader

RECIPE = {
    "fields": {
        "text": {"kind": "text", "tokenizer": "bytes", "length": {"source": "outlier", "policy": "reject", "max": 5}}
    },
    "batching": {"batch_size": 4},
}
ROWS = [{"text": "x" * size} for size in (1, 2, 4, 9)]


@pytest.mark.filterwarnings("error:.*cache")
@pytest.mark.parametrize("flags", [[], ["--eval"]])
def test_it_fills_the_cache_that_a_loader_then_uses(varlen, write, tmp_path, flags):
    recipe, data = write("r.yaml", RECIPE), write("d.jsonl", ROWS)
    code, out, _ = varlen("measure", recipe, data, "--cache", "new/cache", *flags)
    assert code == 0 and "4 samples, 3 kept; rejected: 1 too_long" in out
    assert out.splitlines()[2].split() == ["text", "1", "2", "4", "7"]
    files = {path: path.stat().st_mtime_ns for path in (tmp_path / "new/cache").iterdir()}
    assert sorted(path.name.partition("-")[0] for path in files) == ["lengths", "tokens"]
    build_loader(recipe, DataFile(data), cache="new/cache", train=not flags)
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "new/cache").iterdir()} == files


def test_faults_have_their_exit_codes(varlen, write):
    recipe, data = write("r.yaml", RECIPE), write("d.jsonl", ROWS)
    code, _, err = varlen("measure", recipe, write("bad.jsonl", [{"other": "x"}]))
    assert code == 1 and "'text' is missing" in err
    for cache, cause in (
        (data, "not a varlen cache"),
        (data / "a", "cannot be written"),
        (data / "a.npz", "cannot be written"),
    ):
        code, _, err = varlen("measure", recipe, data, "--cache", cache)
        assert code == 2 and cause in err
