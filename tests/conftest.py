import gc
import multiprocessing
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
torch.set_num_threads(1)
gc.set_threshold(50_000, 20, 20)  # a full collection walks all that torch and transformers have imported

settings.register_profile(
    "quick", max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=5000, derandomize=False)
# To kill a mutant, any failing example will do.
settings.register_profile("mutants", settings.get_profile("quick"), phases=[Phase.explicit, Phase.generate])
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_collection_modifyitems(items):
    """Folders whose tests fork go first, while the process is small. Those with only quick tests fill the end."""
    first, last = (
        ["loading", "pretraining", "core", "project", "integrations"],
        ["sampling", "forms", "tables", "recipe"],
    )
    rank = {name: at - len(first) for at, name in enumerate(first)} | {name: 1 + at for at, name in enumerate(last)}
    items.sort(key=lambda item: rank.get(item.path.parent.name, 0))


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def _cheap_garbage_collection():
    """A collection need not go through what earlier modules imported and cached. Each training run asks for one."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture
def fresh_check_worker(monkeypatch):
    """`check`'s worker gets the same pickles as a spawned one, and need not import torch again."""
    from tests.loading.helpers import FRESH

    stand_in = SimpleNamespace(get_context=lambda _: FRESH, current_process=multiprocessing.current_process)
    monkeypatch.setattr("varlen.inspection.check.worker.multiprocessing", stand_in)


@pytest.fixture(scope="session")
def data():
    """The folder of real data sets."""
    folder = os.environ.get("VARLEN_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs the real data: set VARLEN_DATA to its folder")
    return Path(folder).resolve()
