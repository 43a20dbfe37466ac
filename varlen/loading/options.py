"""The DataLoader options that `build_loader` passes on, and those that are the recipe's to decide."""

from __future__ import annotations

import inspect
from collections.abc import Mapping

from torch.utils.data import DataLoader

from varlen.errors import VarlenError, nearest

_REMEDIES = {
    "batch_size": "Set batching.batch_size in the recipe",
    "shuffle": "Set batching.shuffle in the recipe, or pass train=False to evaluate",
    "drop_last": "Set batching.drop_last in the recipe",
    "sampler": "For an order of your own, give build_collator(cfg) to a plain DataLoader",
    "batch_sampler": "For an order of your own, give build_collator(cfg) to a plain DataLoader",
    "collate_fn": "For a collator of your own, give build_sampler(cfg, lengths) to a plain DataLoader",
}


def check_options(options: Mapping[str, object]) -> None:
    """Refuse an option that is unknown, or would contradict the recipe or the state."""
    known = inspect.signature(DataLoader.__init__).parameters.keys() - {"self", "dataset"}
    for name in options:
        if name in _REMEDIES:
            raise VarlenError(f"build_loader takes no {name}: the recipe forms the batches. {_REMEDIES[name]}")
        if name not in known:
            raise VarlenError(f"build_loader and DataLoader have no option {name!r}.{nearest(name, known)}")
    if not options.get("in_order", True):
        raise VarlenError("in_order=False would put ranks out of step and make the state wrong. Leave it out")
