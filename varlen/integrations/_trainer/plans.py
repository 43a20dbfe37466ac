"""Which version of the batch plan a checkpoint's count of training steps refers to."""

from __future__ import annotations

from pathlib import Path

from accelerate.utils import gather_object

from varlen.integrations._ranks import read_state, write_state
from varlen.loading.loader import Loader
from varlen.sampling.progress import whole_number

_FILE = "varlen_plan.json"


def save_version(loader: Loader, checkpoint: Path) -> None:
    write_state(checkpoint / _FILE, {"version": loader.state_dict()["version"]})


def restore_version(loader: Loader, checkpoint: Path) -> None:
    """Make the loader plan as it did when the checkpoint was saved. One of varlen 0.1.0 has no file, and version 1."""
    own = read_state(checkpoint / _FILE).get("version") if (checkpoint / _FILE).exists() else 1
    version = max(gather_object([whole_number("version", own, 1)]))  # a machine may lack the file that another has
    state = loader.state_dict()
    if version != state["version"] and not loader.sharded:
        loader.load_state_dict({**state, "version": version})
