"""Keep one stretch, drawn afresh in each epoch; the central one in evaluation."""

from varlen.policies.base import Choice, Cut, declare_policy


@declare_policy("window", random=True)
def window(cut: Cut) -> Choice:
    spare = cut.length - cut.keep
    start = cut.draw(spare + 1) if cut.train else spare // 2
    return slice(start, start + cut.keep)
