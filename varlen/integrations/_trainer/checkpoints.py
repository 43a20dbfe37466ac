"""The loader's state in a Trainer's checkpoint, where it is a part of `trainer_state.json`."""

from __future__ import annotations

from itertools import islice
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING

from accelerate.utils import gather_object

from varlen.errors import VarlenError
from varlen.integrations._ranks import load_own_state, read_state
from varlen.integrations._trainer.arguments import changed
from varlen.integrations.accelerate import optimizer_steps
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
            elif loader.is_stream:
                self._migrate_stream(loader, args)
            else:
                self._migrate_data_set(loader, args)
        except VarlenError as error:
            raise VarlenError(
                f"cannot resume the data from {self._folder}: {error}. To keep the model and the optimizer but start "
                "the epoch again, set ignore_data_skip=True"
            ) from error

    def _migrate_stream(self, loader: Loader, args: TrainingArguments) -> None:
        """varlen 0.2.0 wrote a file for each process. 0.1.0 wrote none, so its batches are read again."""
        file = self._folder / f"varlen_stream_{args.process_index}.json"
        if all(gather_object([file.exists()])):
            loader.load_state_dict(read_state(file)["loader"])
            return
        _refuse_once_ignored(loader, args, is_first_release=True)
        if len(former_budgets(loader.recipe)) > 1:
            raise VarlenError(
                "it only counts batches, and this shipped recipe had another budget then. Resume with the recipe's "
                "file of that release"
            )
        left = self.global_step
        while left and (
            taken := sum(1 for _ in islice(optimizer_steps(loader, args.gradient_accumulation_steps), left))
        ):
            left -= taken
        loader.load_state_dict(loader.state_dict())  # else a pass that was left would begin again

    def _migrate_data_set(self, loader: Loader, args: TrainingArguments) -> None:
        """These releases kept only the Trainer's count of steps, and 0.2.0 also the version of its planner."""
        file, accumulation = self._folder / "varlen_plan.json", args.gradient_accumulation_steps
        version = max(gather_object([read_state(file)["version"] if file.exists() else 0]))
        epochs = self._trainer_state["epoch"]  # the whole ones, and the share of the last one's batches that were taken
        epoch, steps = divmod(self.global_step, ceil(self.global_step / epochs - 1e-9))
        if batches := steps * accumulation:
            _refuse_once_ignored(loader, args, is_first_release=not version)
        loader._skip(epoch, batches, batches and round(batches / (epochs - epoch)), version or 1)


def _refuse_once_ignored(loader: Loader, args: TrainingArguments, is_first_release: bool) -> None:
    """A count of batches means other samples once an argument is followed that the release passed over."""
    ignored = [*_ONCE_IGNORED, "data_seed"] if is_first_release else [*_ONCE_IGNORED]
    if is_first_release or loader.recipe.batching.max_tokens:
        ignored.append("dataloader_drop_last")
    for name, value in changed(args).items():
        if name in ignored and value not in (None, "group_by_length"):
            raise VarlenError(f"the release of varlen that saved it ignored {name}={value!r}. Remove that argument")
