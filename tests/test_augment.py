import pytest
import torch
import torchvision.transforms.v2.functional as tv
from helpers import noise, recipe

from classlab.data import augment as ours

IMAGES = torch.from_numpy(noise(8, 20, 24, 3))
PLANES = IMAGES.permute(0, 3, 1, 2)


def assert_matches(batch, expected, atol=0.0):
    torch.testing.assert_close(batch.permute(0, 3, 1, 2).float(), torch.stack(expected).float(), atol=atol, rtol=0)


@pytest.mark.parametrize("seed", range(5))
def test_flips_and_shifts_match_torchvision(seed):
    torch.manual_seed(seed)
    hflip, vflip = torch.rand(2, 8) < 0.5
    down, right = torch.randint(-4, 5, (2, 8))
    expected = []
    for number, image in enumerate(PLANES):
        image = tv.horizontal_flip(image) if hflip[number] else image
        image = tv.vertical_flip(image) if vflip[number] else image
        expected.append(tv.crop(tv.pad(image, 4, padding_mode="reflect"), 4 - down[number], 4 - right[number], 20, 24))
    assert_matches(ours.flip_and_shift(IMAGES, hflip, vflip, down, right), expected)


@pytest.mark.parametrize("seed", range(5))
def test_crops_and_erasing_match_torchvision(seed):
    torch.manual_seed(seed)
    boxes = torch.cat([torch.randint(0, 8, (8, 2)), torch.randint(4, 13, (8, 2))], dim=1)
    shares = boxes / torch.tensor([20, 24, 20, 24])
    pairs = list(zip(PLANES.float(), boxes.tolist(), strict=True))
    assert_matches(
        ours.resized_crop(IMAGES, shares, 40), [tv.resized_crop(x, *box, [40, 40]) for x, box in pairs], 0.01
    )
    assert_matches(ours.erase(IMAGES, shares), [tv.erase(x, *box, torch.tensor(128.0)) for x, box in pairs])


def test_colour_changes_match_torchvision():
    factors = 0.5 + torch.rand(3, 8, generator=torch.Generator().manual_seed(0))
    expected = [
        255 * tv.adjust_saturation(tv.adjust_contrast(tv.adjust_brightness(image / 255, bright), contrast), saturation)
        for image, (bright, contrast, saturation) in zip(PLANES, factors.T.tolist(), strict=True)
    ]
    assert_matches(ours.jitter(IMAGES, *factors), expected, 0.01)
    assert_matches(ours.greyscale(IMAGES), list(tv.rgb_to_grayscale(PLANES.float())), 0.01)


@pytest.mark.parametrize("setting", ["hflip", "vflip", "greyscale", "erase"])
def test_each_image_has_its_own_chance(setting):
    config, copies = recipe("augment=none", f"augment.{setting}=0.3").augment, IMAGES[:1].repeat(2000, 1, 1, 1)
    changed = (ours.augment(copies, ours.draw(config, 2000, 0, 0), config, 24) != copies).flatten(1).any(1)
    assert changed.float().mean() == pytest.approx(0.3, abs=0.04)


def test_crop_boxes_lie_inside_with_the_asked_area_and_shape():
    top, left, height, width = ours._boxes(torch.rand(5000, 4), (0.5, 1), ours.CROP_RATIOS).T
    assert min(top.min(), left.min()) >= -1e-6 and max((top + height).max(), (left + width).max()) <= 1 + 1e-6
    assert (height * width).mean() == pytest.approx(0.75, abs=0.01)
    assert (width / height).aminmax() == pytest.approx((3 / 4, 4 / 3), abs=0.01)


def test_alternating_flips_show_both_sides_in_any_two_epochs():
    config = recipe("augment=flip", "augment.alternate_flips=true").augment
    one, other = (ours.draw(config, 500, 0, epoch)[:, 0] < 0.5 for epoch in (3, 4))
    assert (one != other).all() and 200 < one.sum() < 300
