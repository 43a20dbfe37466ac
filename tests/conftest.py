import gc
import os
from pathlib import Path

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


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session")
def data():
    """The folder of real data sets."""
    folder = os.environ.get("VARLEN_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs the real data: set VARLEN_DATA to its folder")
    return Path(folder).resolve()
