"""`augment=`: random changes that keep followers aligned and resume exact."""

import numpy as np
import pytest
import torch

import varlen
from tests.helpers import crop, lists, many, one, window


def flip(array, rng):
    return np.flip(array, [axis for axis in (0, -2, -1) if rng.random() < 0.5])


def noisy(array, rng):
    array += rng.normal(size=array.shape).astype(array.dtype)
    return array


def test_it_gets_a_copy_of_the_kept_steps_in_the_fields_dtype():
    given, seen = np.arange(10, dtype=np.uint8), []

    def centre(array, rng):
        seen.append((array.dtype, array.tolist(), type(rng)))
        array -= 100
        return array

    batch = one("array", length=crop(4), pad={"value": 7}, options={"augment": {"x": centre}})([given, given[:2], []])
    assert seen == [(np.float32, [3, 4, 5, 6], np.random.Generator), (np.float32, [0, 1], np.random.Generator)]
    assert batch["x"].tolist() == [[-97, -96, -95, -94], [-100, -99, 7, 7], [7] * 4]
    assert given.tolist() == list(range(10))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_follower_gets_its_leaders_generator_and_padding_stays_in_place(side):
    collate = many(
        image={"kind": "image", "length": window(4), "crop_or_pad": [4, 7], "pad": {"side": side, "value": -1}},
        mask={"kind": "image", "follows": "image", "dtype": "int64", "pad": {"value": -1}, "optional": True},
        options={"augment": {"image": flip, "mask": flip}},
    )
    stacks = [np.arange(depth * 30).reshape(depth, 6, 5) for depth in (3, 9) * 8]
    batch = collate([{"image": stack, "mask": stack} for stack in stacks] + [{"image": stacks[0]}])
    assert torch.equal(batch["image"][:-1], batch["mask"][:-1].float())
    assert all((stack >= 0).all() for stack in batch.unpad("image"))
    assert len({str(stack.tolist()) for stack in batch.unpad("image")[::2]}) > 3


def test_targets_are_made_from_the_augmented_ids_also_when_packed():
    options = {"augment": {"x": lambda ids, rng: ids + 10}}
    collate = one(targets={"objective": "causal", "shift": True}, top={"batching": {"pack": 8}}, options=options)
    batch = collate([[1, 2, 3], [4, 5, 6, 7]])
    assert lists(batch) == [[11, 12], [14, 15, 16]]
    assert lists(batch, "labels") == [[12, 13], [15, 16, 17]]


def test_evaluation_and_measuring_never_call_it():
    recipe, augment = {"fields": {"x": {"kind": "array"}}, "on_error": "reject"}, {"x": lambda array, rng: 1 / 0}
    assert lists(varlen.build_collator(recipe, train=False, augment=augment)([[1, 2]])) == [[1, 2]]
    assert len(varlen.build_loader(recipe | {"batching": {"batch_size": 1}}, [[1, 2], [3]], augment=augment)) == 2


def test_draws_follow_the_seed_the_epoch_and_the_sample_so_resume_is_exact():
    data = [np.zeros(3 + at % 4) for at in range(12)]

    def loader(size=3, seed=0):
        recipe = {"fields": {"x": {"kind": "array"}}, "batching": {"batch_size": size}, "seed": seed}
        return varlen.build_loader(recipe, data, augment={"x": noisy})

    def by_index(batches):
        return {index: row for batch in batches for index, row in zip(batch.indices, lists(batch))}

    unbroken = loader()
    first, second = by_index(unbroken), by_index(unbroken)
    assert first == by_index(loader(size=5))
    assert len({row[0] for run in (first, second, by_index(loader(seed=1))) for row in run.values()}) == 36
    broken, resumed = loader(), loader()
    start = next(iter(broken))
    resumed.load_state_dict(broken.state_dict())
    assert by_index([start, *resumed]) == first


def test_each_piece_of_a_split_sample_has_its_own_draws():
    batch = one("array", length={"policy": "split", "max": 2}, options={"augment": {"x": noisy}})([np.zeros(6)])
    assert len(batch["x"].unique()) == 6


@pytest.mark.parametrize(
    ("function", "reason", "words"),
    [
        (lambda array, rng: array[1:], "wrong_shape", r"augment\['x'\].*\(3,\) to \(2,\)"),
        (lambda array, rng: array + 0.5, "lossy_cast", "int64"),
    ],
)
def test_a_result_that_does_not_fit_names_the_sample(function, reason, words):
    with pytest.raises(varlen.SampleError, match=words) as caught:
        one(options={"augment": {"x": function}})([[], [1, 2, 3]])
    assert (caught.value.reason, caught.value.field, caught.value.position) == (reason, "x", 1)


def test_wrong_use():
    with pytest.raises(varlen.VarlenError, match="returned None"):
        one(options={"augment": {"x": lambda array, rng: None}})([[1]])
    for augment in ({"y": flip}, {"x.waveform": flip}, {"label": flip}, {"x": 3}, flip):
        with pytest.raises(varlen.RecipeError, match="augment"):
            many(x={"kind": "text"}, label={"kind": "label"}, options={"augment": augment, "train": False})
