"""The states and the pickled lengths that earlier releases wrote."""

import json
import pickle

import numpy as np
import pytest

import varlen
from tests.released.states import CASES, FOLDERS, LENGTHS_RECIPES, data_of, run

RECORDS = {release: json.loads((folder / "states.json").read_text()) for release, folder in FOLDERS.items()}
# These epochs leave samples out by design, and today's leave out others.
LOSSY = ("bucket shares", "two budgets")


@pytest.mark.filterwarnings("ignore:varlen repeats")
@pytest.mark.parametrize(
    ("release", "name"),
    [(release, name) for release in RECORDS for name in RECORDS[release]],
)
def test_a_released_state_gives_the_samples_that_were_to_come(release, name, tmp_path):
    case, saved = CASES[name], RECORDS[release][name]
    world_size = case.runs[-1][0]
    _, untouched = run(case, tmp_path, world_size, saved["state"], 0)
    first, state = run(case, tmp_path, world_size, untouched, 1)
    rest, _ = run(
        case, tmp_path, world_size if name in ("sharded", "mix, dropping") else 3, json.loads(json.dumps(state))
    )
    assert state["version"] == 3
    if name not in LOSSY:
        assert sorted(first + rest) == saved["after"]
    else:
        seen = saved["before"] + first + rest
        assert len(seen) == len(set(seen)) and len(first + rest) > 0.7 * len(saved["after"])


@pytest.mark.parametrize("release", RECORDS)
def test_a_released_state_of_another_recipe_or_data_set_is_refused(release, tmp_path):
    state = RECORDS[release]["rows"]["state"]
    with pytest.raises(varlen.VarlenError, match="saved with a different recipe"):
        run(CASES["tokens"], tmp_path, 2, state)
    with pytest.raises(varlen.VarlenError, match="saved with different data"):
        run(CASES["rows"]._replace(data="alike"), tmp_path, 2, state)
    with pytest.raises(varlen.VarlenError, match="at batch 99 of an epoch that has"):
        run(CASES["rows"], tmp_path, 2, {**state, "taken": [{"world_size": 2, "steps": 99}]})
    with pytest.raises(varlen.VarlenError, match="the state is damaged"):
        run(CASES["rows"], tmp_path, 2, {**state, "taken": 3})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("varlen.sampling.strategies.bands.AIM", 0.9),
        ("numpy.random.default_rng", lambda seed: np.random.Generator(np.random.Philox(seed))),
    ],
)
def test_a_released_state_is_refused_if_its_plan_cannot_be_made_again(name, value, tmp_path, monkeypatch):
    monkeypatch.setattr(name, value)
    with pytest.raises(varlen.VarlenError, match="does not reproduce"):
        run(CASES["tokens"], tmp_path, 2, RECORDS["0.2.0"]["tokens"]["state"])


def test_a_count_of_released_batches_of_split_texts_is_one_in_their_pieces():
    field = {"kind": "text", "targets": {}, "length": {"policy": "split", "max": 4}}
    recipe = {"fields": {"ids": field}, "batching": {"batch_size": 1, "shuffle": False}}
    loader = varlen.build_loader(recipe, [list(range(8))])
    loader._skip(0, 1, of=2)
    assert [batch["ids"].tolist() for batch in loader] == [[[4, 5, 6, 7]]]


@pytest.mark.parametrize("release", RECORDS)
@pytest.mark.parametrize("name", LENGTHS_RECIPES)
def test_released_lengths_open(release, name):
    pytest.importorskip("numpy._core", reason="this NumPy cannot unpickle the arrays of NumPy 2")
    samples, lengths = data_of("list", None), pickle.loads((FOLDERS[release] / f"{name}.pickle").read_bytes())
    loaders = [varlen.build_loader(LENGTHS_RECIPES[name], samples, lengths=each) for each in (lengths, None)]
    assert [batch.indices for batch in loaders[0]] == [batch.indices for batch in loaders[1]]
