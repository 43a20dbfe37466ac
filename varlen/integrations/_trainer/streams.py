"""A stream under the Trainer, which knows neither where its passes end nor how far a checkpoint had come."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from accelerate.utils import gather_object
from torch.utils.data import IterableDataset

from varlen.batch import Batch
from varlen.errors import VarlenError
from varlen.integrations._ranks import read_state, write_state
from varlen.loading.loader import Loader

if TYPE_CHECKING:
    from transformers import TrainingArguments


class StreamPasses:
    """A stream's loader that counts its own passes.

    It has no `set_epoch`, because a resumed Trainer counts a stream's passes from 0 again.
    """

    def __init__(self, loader: Loader, args: TrainingArguments) -> None:
        self._loader, self._args = loader, args
        self._current_pass: Iterator[Batch] | None = None

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or name == "set_epoch":
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Batch]:
        begun, self._current_pass = self._current_pass, None
        return begun or iter(self._loader)

    def save(self, checkpoint: Path) -> None:
        """Put this process's position into a checkpoint's folder."""
        write_state(self._file(checkpoint), {"processes": self._args.world_size, "loader": self._loader.state_dict()})

    def resume(self, checkpoint: Path | None, training_steps: int) -> None:
        """Go to the checkpoint's position. Without one on every process, go through the earlier batches."""
        own = read_state(self._file(checkpoint)) if checkpoint and self._file(checkpoint).exists() else None
        processes = gather_object([own and own["processes"]])
        if other := set(processes) - {None, self._args.world_size}:
            raise VarlenError(
                f"{checkpoint} was saved by {other.pop()} processes, and {self._args.world_size} are resuming it. "
                "Resume with as many, or start the stream again with ignore_data_skip=True"
            )
        if own and all(processes):
            self._loader.load_state_dict(own["loader"])  # type: ignore[arg-type]
        else:
            self._replay(training_steps)

    def _file(self, checkpoint: Path) -> Path:
        return checkpoint / f"varlen_stream_{self._args.process_index}.json"

    def _replay(self, training_steps: int) -> None:
        """The Trainer also steps on the short window of batches at the end of a pass."""
        while training_steps:
            batches, before = iter(self._loader), training_steps
            while training_steps and sum(1 for _ in islice(batches, self._args.gradient_accumulation_steps)):
                training_steps -= 1
            if training_steps == before:
                return
            self._current_pass = batches


class EndlessPasses(IterableDataset[Batch]):
    """All passes as one, for versions of the Trainer that resume by skipping batches in a loader of their own."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Batch]:
        while True:
            batch = None
            for batch in self._loader:
                yield batch
            if batch is None:
                return
