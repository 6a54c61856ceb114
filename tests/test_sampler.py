"""Which images an epoch takes."""

import pytest
import torch
from helpers import TINY, epoch_rows, noise, recipe, summary

from classlab.data.augment import augment, draw
from classlab.data.split import Split
from classlab.hardware import Hardware
from classlab.training.sampler import Sampler
from classlab.training.step import Stepper
from classlab.training.team import Team

IMAGES = Split.whole(torch.from_numpy(noise(200, 32, 32, 3)), torch.arange(200) % 2)


def sampler(*overrides):
    return Sampler(len(IMAGES), recipe("data.batch_size=16", *overrides), Hardware(torch.device("cpu")), Team(), {})


def epochs(chooser, count):
    """Each epoch's positions and inputs, from a model that finds an image harder the later it stands."""
    for epoch in range(count):
        positions, inputs, labels = map(torch.cat, zip(*chooser.batches(IMAGES, epoch, 0, 32), strict=True))
        assert torch.equal(labels, IMAGES.labels[positions])
        chooser.note(positions, torch.eye(2)[1 - labels] * positions[:, None] / 50, labels)
        chooser.end_epoch(epoch)
        yield positions, inputs


@pytest.mark.parametrize("for_graphs", [False, True])
@pytest.mark.parametrize("first_step", [0, 3, 10, 12])
def test_batches_augmented_together_equal_those_augmented_alone(first_step, for_graphs):
    chooser = sampler("augment=strong")
    config, batches = chooser.recipe.augment, list(chooser.batches(IMAGES, 2, first_step, 32, for_graphs))
    assert torch.equal(torch.cat([batch.positions for batch in batches]), chooser.order(2)[16 * first_step :])
    for positions, inputs, _ in batches:
        alone = augment(IMAGES.store[positions], draw(config, 200, 0, 2)[positions], config, 32)
        torch.testing.assert_close(inputs, alone, atol=0.01, rtol=0)


@pytest.mark.parametrize(("focus", "needed"), [(1, 1), (0.5, 2), (0.3, 4)])
def test_every_image_is_seen_before_any_is_preferred(focus, needed):
    taken = [positions.tolist() for positions, _ in epochs(sampler(f"trainer.focus={focus}"), needed)]
    assert {len(set(positions)) for positions in taken} == {200 * focus}
    assert set().union(*taken) == set(range(200))


def test_hard_images_come_more_often_and_easy_ones_still_come_back():
    visits = torch.cat([positions for positions, _ in epochs(sampler("trainer.focus=0.5"), 30)]).bincount()
    assert visits[150:].min() > 3 * visits[:10].max() and visits.min() > 2


def test_an_images_visits_alternate_between_its_sides():
    mirrored = [[] for _ in range(200)]
    for positions, inputs in epochs(sampler("trainer.focus=0.5", "augment=flip", "augment.alternate_flips=true"), 12):
        for position, image in zip(positions, inputs, strict=True):
            mirrored[position].append(not torch.equal(image, IMAGES.store[position]))
    assert all(sides[1:] == [not side for side in sides[:-1]] for sides in mirrored)


def test_a_focused_run_counts_the_images_that_it_took(train):
    folder = train(*TINY, "trainer.focus=0.5", "data.val_fraction=0", "data.batch_size=25")
    assert [row["step"] for row in epoch_rows(folder)] == [4, 8] and "50% of the images" in summary(folder)["training"]


def test_training_accuracy_is_over_the_epochs_own_images(train, monkeypatch):
    monkeypatch.setattr(Stepper, "__call__", lambda _, __, labels, *rest: (torch.ones(()), torch.eye(10)[labels]))
    assert [row["train_accuracy"] for row in epoch_rows(train("trainer.focus=0.5"))] == [1, 1]


def test_a_focus_that_would_leave_images_unseen_is_refused(train):
    train("trainer.focus=0.4", code=1)
    assert "never be seen" in train.result.err
