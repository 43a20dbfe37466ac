"""Limits in seconds, once a field knows the rate of its steps."""

from __future__ import annotations

from dataclasses import replace

from varlen.recipe.clock import PENDING, Clock, Seconds
from varlen.recipe.rules import Rules
from varlen.recipe.schema import Field

_MOST_STEPS = 2**31 - 1


def length_in_steps(field: Field, clock: Clock, rules: Rules) -> Field:
    """The field with its clock, and with each length that was written in seconds as a count of steps."""
    length = field.length
    timed = {key: value.seconds for key, value in vars(length).items() if isinstance(value, Seconds)}
    steps = dict.fromkeys(timed, 0)
    for key, seconds in timed.items() if clock != PENDING else ():
        # A limit admits a clip of just that duration. The other keys measure a stretch within a clip.
        steps[key] = clock.steps_in(seconds) if key in ("min", "max") else round(seconds * clock.per_second)
        least = 1 if key == "max" else 0
        cause = f"that is {steps[key]:,} steps; allowed: {least} to {_MOST_STEPS:,}"
        rules.need(least <= steps[key] <= _MOST_STEPS, f"length.{key}", cause)
    if clock == PENDING and ("max" in timed or length.max is None):
        steps["max"] = _MOST_STEPS
    return replace(field, clock=clock, timed=bool(timed), length=replace(length, **steps))  # type: ignore[arg-type]
