"""The loader's state in a Trainer's checkpoint, where it is a part of `trainer_state.json`."""

from __future__ import annotations

from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING

from accelerate.utils import gather_object

from varlen.errors import VarlenError
from varlen.integrations._ranks import load_own_state, read_state
from varlen.integrations._trainer.arguments import changed
from varlen.loading.loader import Loader
from varlen.loading.migrations.recipes import former_budgets

if TYPE_CHECKING:
    from transformers import TrainingArguments

STATE_KEY = "varlen"
_ONCE_IGNORED = ("max_length", "truncation_mode", "pad_to_multiple_of", "dataset_text_field", "train_sampling_strategy")


class Checkpoint:
    """A folder that the Trainer resumes from."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._trainer_state = folder, read_state(folder / "trainer_state.json")
        self._saved = self._trainer_state["stateful_callbacks"].get(STATE_KEY)
        self.global_step: int = self._trainer_state["global_step"]
        self.follows_seed: bool = self._saved is not None and self._saved["follows_seed"]

    def restore(self, loader: Loader, args: TrainingArguments) -> None:
        """Move the loader to where it stood when the checkpoint was saved."""
        try:
            if self._saved is not None:
                load_own_state(loader, self._saved, args.process_index)
            else:
                self._migrate(loader, args)
        except VarlenError as error:
            raise VarlenError(
                f"cannot resume the data from {self._folder}: {error}. To keep the model and the optimizer but start "
                "the epoch again, set ignore_data_skip=True"
            ) from error

    def _migrate(self, loader: Loader, args: TrainingArguments) -> None:
        """varlen 0.1.0 kept only the Trainer's counts. 0.2.0 added its planner's version, and a stream's state."""
        plan, stream = self._folder / "varlen_plan.json", self._folder / f"varlen_stream_{args.process_index}.json"
        version = max(gather_object([read_state(plan)["version"] if plan.exists() else 0]))
        taken, accumulation = self.global_step, args.gradient_accumulation_steps
        if not loader.is_stream:
            epochs = self._trainer_state["epoch"]  # the whole ones, and the share of the last one's batches
            epoch, steps = divmod(taken, ceil(taken / epochs - 1e-9))
            if batches := steps * accumulation:
                _refuse_once_ignored(loader, args, version)
            loader._skip(epoch, batches, batches and round(batches / (epochs - epoch)), version or 1)
        elif version or loader.sharded:  # a process that is new takes another's state; if none has one, that fails
            saved = gather_object([read_state(stream)] if stream.exists() else []) or [read_state(stream)]
            load_own_state(loader, {"processes": [each["loader"] for each in saved]}, args.process_index)
        elif len(former_budgets(loader.recipe)) > 1:
            raise VarlenError(
                "it only counts batches, and this shipped recipe had another budget then. Resume with the recipe's "
                "file of that release"
            )
        else:
            _refuse_once_ignored(loader, args, version)
            loader._skip_in_stream(taken, accumulation)


def _refuse_once_ignored(loader: Loader, args: TrainingArguments, version: int) -> None:
    """A count of batches means other samples once an argument is followed that the release passed over."""
    ignored = [*_ONCE_IGNORED] if version else [*_ONCE_IGNORED, "data_seed"]
    if not version or loader.recipe.batching.max_tokens:
        ignored.append("dataloader_drop_last")
    for name, value in changed(args).items():
        if name in ignored and value not in (None, "group_by_length"):
            raise VarlenError(f"the release of varlen that saved it ignored {name}={value!r}. Remove that argument")
