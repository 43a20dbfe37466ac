"""Small messages between the ranks of one loader, through the key-value store of `torch.distributed`.

The store works under every backend, NCCL included, and needs no collective call. So it cannot
interfere with the model's own communication, and a rank that never builds the loader blocks nobody.
"""

from __future__ import annotations

import os
import time
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch.distributed as dist

from varlen._util.internals import default_store
from varlen.errors import VarlenError

PATIENCE = 15.0
"""The seconds that a rank waits for another that may never come."""

# All ranks have waited for each other for so many seconds: they are not at the same place.
_DEADLOCK = 5.0
_OPENED: Counter[tuple[str, int]] = Counter()


class RankError(VarlenError):
    """The ranks disagree, or one of them has failed. All of them are told."""


class Channel:
    """Connects this process with one process of each other rank: those that opened `topic` as often before.

    Several processes may have the same rank, as under tensor parallelism. Each gets a channel of its own.
    """

    def __init__(self, topic: str, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        # torchrun keeps its store when it restarts a job.
        topic = f"varlen/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{topic}/{world_size}"
        _OPENED[topic, rank] += 1
        topic += f"/{_OPENED[topic, rank]}"
        self._prefix = f"{topic}/{default_store().add(f'{topic}/rank{rank}', 1)}"
        self.store.add("members", 1)
        self._compared: dict[str, list[str]] = {}
        self._missed: str | None = None  # the last comparison that some rank did not come to
        self._failures: list[str] = []  # those that this rank has raised
        self._posted_failure = False
        self.told: set[str] = set()  # the early rounds of exchanges that this rank has taken part in
        self.passes: Counter[str] = Counter()  # by exchange, the passes that went beyond its early rounds

    @property
    def store(self) -> dist.Store:
        """The keys of this channel. It is looked up at each use, so a channel can be pickled."""
        return dist.PrefixStore(self._prefix, default_store())

    @property
    def everyone_came(self) -> bool:
        """Whether all ranks took part in the last comparison."""
        return self._missed is None

    def everyone_at(self, key: str) -> bool:
        return self.store.add(key, 0) >= self.world_size

    def compare(self, place: str, value: str, difference: str) -> None:
        """Raise an error on every rank, with the message `difference`, unless all have this `value` at `place`."""
        values = self._compared.setdefault(place, [])  # a pass that was given up comes here again
        is_new = value not in values
        values += [value] * is_new
        key = f"{place}/{values.index(value)}"
        with suppress(dist.DistError):  # the rank that holds the store has finished its work
            if self.store.compare_set(f"{key}/value", "", value).decode() != value:
                raise self.fail(difference)
            self.store.add(key, int(is_new))
            if self._missed is None or self.everyone_at(self._missed):
                self._missed = None if self.wait(lambda: self.everyone_at(key), PATIENCE) else key
                # A rank that has used this loader before is only late, as when it is saving a checkpoint.
                if self._missed and not self.everyone_at("members"):
                    warnings.warn(
                        f"varlen: rank {self.rank} waited {PATIENCE:g} s for the other ranks to reach the same place "
                        "in this loader, and goes on with its own share of the samples. To give one rank all of them, "
                        "pass world_size=1",
                        stacklevel=2,
                    )
            self.raise_if_failed()

    def share(self, count: int, compute: Callable[[int], bytes]) -> list[bytes]:
        """`compute(part)` for each of `count` parts, of up to a few MB each. All ranks get the same results.

        Each part is computed by the rank that claims it first, so a rank that is alone does them all.
        A part whose rank fails or stalls is computed again by another. Call this once for a channel.
        """
        store, results = self.store, {}
        slowest = 0.0
        while (part := store.add("claimed", 1) - 1) < count:
            began = time.monotonic()
            try:
                results[part] = store.compare_set(f"part{part}", "", b"=" + compute(part))  # type: ignore[arg-type]
            except BaseException:
                store.set("abandoned", "")
                raise
            slowest = max(slowest, time.monotonic() - began)
        for part in sorted(set(range(count)) - set(results)):
            key = f"part{part}"
            self.wait(lambda key=key: store.check([key]) or store.check(["abandoned"]), PATIENCE + 4 * slowest)  # type: ignore[misc]
            done = store.check([key])
            results[part] = store.get(key) if done else store.compare_set(key, "", b"=" + compute(part))  # type: ignore[arg-type]
        if store.add("finished", 1) == self.world_size:
            for part in range(count):
                store.delete_key(f"part{part}")
        return [results[part][1:] for part in range(count)]

    def wait(self, ready: Callable[[], bool], seconds: float) -> bool:
        """Whether `ready()` came true in time. Another rank's failure is raised here, and so is a deadlock."""
        began = last_active = time.monotonic()
        waiting = False
        try:
            while not ready():
                self.raise_if_failed()
                now = time.monotonic()
                if now - began > seconds:
                    return False
                if not waiting and now - began > 1:
                    waiting = bool(self.store.add("waiting", 1))
                if not (waiting and self.everyone_at("waiting")):
                    last_active = now
                elif now - last_active > _DEADLOCK:
                    raise self.fail(
                        "the ranks are at different places in the loader, so samples would be lost and repeated. "
                        "Call set_epoch and load_state_dict on every rank, with states from the same training step"
                    )
                time.sleep(min(0.0002 + (now - began) / 8, 0.05))
            return True
        finally:
            if waiting:
                self.store.add("waiting", -1)

    def fail(self, message: str) -> RankError:
        """Tell the other ranks, and give the error for this one to raise."""
        self._failures.append(f"{self.rank}.{len(self._failures)} {message}")
        self._posted_failure = True
        with suppress(dist.DistError):
            self.store.set("failure", self._failures[-1])
        return RankError(message)

    def raise_if_failed(self) -> None:
        failure = self.store.check(["failure"]) and self.store.get("failure").decode()
        if failure and failure not in self._failures:
            self._failures.append(failure)
            raise RankError(failure.partition(" ")[2])

    def retry(self) -> None:
        """Take back this rank's failure, because it starts another pass."""
        if self._posted_failure:
            self._posted_failure = False
            self.store.set("failure", "")

    def withdraw_if_alone(self) -> bool:
        """If no other rank has ever opened this channel, take back what was compared, and say so."""
        if self._missed is None or self.store.add("members", 0) > 1:
            return False
        for place, values in self._compared.items():
            for number in range(len(values)):
                self.store.delete_key(f"{place}/{number}/value")
                self.store.add(f"{place}/{number}", -1)
        for key in self.told:
            self.store.delete_key(f"{key}/numbers")
            self.store.add(key, -1)
        self._compared.clear()
        self.told.clear()
        return True

    def expect_everyone(self) -> None:
        """Wait for the others at the next comparison, though they did not come to the last."""
        self._missed = None


class Exchange:
    """Adds up a few numbers over all ranks, round after round of one pass. A round costs each rank a few requests.

    A rank tells its numbers before it waits, and waits only for what the others tell before the same optimizer step,
    so the model's own collective calls cannot deadlock with this.

    Args:
        name: the same on all ranks, and for all passes from one position.
        early: the rounds that a look at the first batch takes. A rank tells each of those once and their results stay,
            so ranks need not agree on how often they looked.
    """

    def __init__(self, channel: Channel, name: str, early: int) -> None:
        self.channel, self._name, self._early = channel, name, early
        self._rounds, self._key = 0, ""

    @property
    def is_early(self) -> bool:
        return self._rounds <= self._early

    def tell(self, *numbers: int) -> None:
        channel, store = self.channel, self.channel.store
        if self._rounds == self._early:
            channel.passes[self._name] += 1
            self._name += f"/pass{channel.passes[self._name]}"
        previous = None if self.is_early else self._key
        self._rounds += 1
        self._key = key = f"{self._name}/{self._rounds}"
        if key in channel.told:
            return
        if self.is_early:
            channel.told.add(key)
        store.append(f"{key}/numbers", np.array(numbers, "<i8").tobytes())  # type: ignore[attr-defined]
        if store.add(key, 1) == channel.world_size:  # the last rank to come adds up for all
            table = np.frombuffer(store.get(f"{key}/numbers"), "<i8").reshape(channel.world_size, -1)
            store.set(f"{key}/result", np.array([table.sum(axis=0), table.max(axis=0)], "<i8").tobytes())  # type: ignore[arg-type]
            for suffix in ("", "/numbers", "/result") if previous else ():
                store.delete_key(f"{previous}{suffix}")

    def result(self) -> list[list[int]]:
        """The sums and the maxima of the round that was told last."""
        channel, store, key = self.channel, self.channel.store, f"{self._key}/result"
        seconds = store.timeout.total_seconds()  # type: ignore[attr-defined]
        if not channel.wait(lambda: store.check([key]), seconds):
            raise channel.fail(
                f"rank {channel.rank} waited {seconds:g} s, the process group's timeout, for the other ranks to reach "
                "the same batch. Every rank must iterate the loader, and leave the loop at the same batch. For a "
                "loader that one rank uses alone, pass world_size=1"
            )
        return np.frombuffer(store.get(key), "<i8").reshape(2, -1).tolist()
