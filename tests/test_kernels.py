import copy

import pytest
import torch
from torch import nn

from classlab.models.kernels import fourier, use_fast_kernels, winograd


@pytest.fixture
def switched(monkeypatch):
    """A copy of a layer, as the given kind of processor would run it."""

    def switch(layer, vectors, *flags):
        monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: vectors)
        monkeypatch.setattr("classlab.models.kernels.cpu_flags", lambda: set(flags))
        use_fast_kernels(fast := copy.deepcopy(layer))
        return fast

    return switch


def output_and_gradients(layer, images, bf16=False):
    with torch.autocast("cpu", enabled=bf16):
        output = layer(images)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return [output, *torch.autograd.grad(output, [images, *layer.parameters()], upstream)]


@pytest.mark.parametrize("tile", winograd.TILES)
@pytest.mark.parametrize("padding", [0, 1])
def test_winograd_is_the_convolution_for_any_side_and_batch(tile, padding):
    torch.manual_seed(tile)
    for side in range(3 - 2 * padding, 20):
        direct = nn.Conv2d(4, 5, 3, padding=padding, bias=False)
        images = torch.randn(int(torch.randint(1, 80, ())), 4, side, side, requires_grad=True)
        filters = winograd.transform_filters(direct.weight, tile)
        outputs = winograd.Convolution.apply(images.permute(0, 2, 3, 1), filters, tile, padding), direct(images)
        upstream = torch.randn_like(outputs[1])
        ours, theirs = ([each, *torch.autograd.grad(each, [images, direct.weight], upstream)] for each in outputs)
        for found, expected in zip(ours, theirs, strict=True):
            assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("constant", ["images", "weight"])
def test_winograd_passes_gradients_to_whichever_wants_them(constant, switched):
    torch.manual_seed(0)
    direct = nn.Conv2d(128, 136, 3, bias=False).requires_grad_(constant != "weight")
    images = torch.randn(80, 128, 12, 12, requires_grad=constant != "images")
    found, expected = (
        torch.autograd.grad(layer(images).relu_().square().sum(), layer.weight if constant == "images" else images)[0]
        for layer in (switched(direct, "AVX2"), direct)
    )
    assert 0 < (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(("count", "side"), [(300, 4), (100, 5), (80, 6), (50, 7), (40, 14), (8, 32)])
def test_a_winograd_layer_matches_the_direct_one(count, side, switched, monkeypatch):
    torch.manual_seed(side)
    direct = nn.Conv2d(128, 136, 3, padding=1)
    fast = switched(direct, "AVX2")
    images = torch.randn(count, 128, side, side, requires_grad=True)
    exact = output_and_gradients(direct, images)
    assert torch.equal(fast(images[:1, :, :, :3]), direct(images[:1, :, :, :3]))  # oblongs are left alone
    monkeypatch.delattr(nn.Conv2d, "forward")
    for found, expected in zip(output_and_gradients(fast, images), exact, strict=True):
        assert (found - expected).norm() < 5e-5 * expected.norm()


def fused_step(layer):
    layer.weight.grad = torch.ones_like(layer.weight)
    torch.optim.Adam([layer.weight], 0.1, fused=True).step()


@pytest.mark.parametrize(
    "change",
    [
        fused_step,
        lambda layer: layer.weight.data.neg_(),
        lambda layer: layer.load_state_dict({"weight": -layer.weight}, assign=True),
    ],
)
def test_transformed_weights_are_never_kept_past_a_change(change, switched):
    fast, images = switched(nn.Conv2d(128, 136, 3, bias=False), "AVX2"), torch.randn(50, 128, 9, 9)
    with torch.no_grad():
        fast(images)
        change(fast)
        expected = nn.functional.conv2d(images, fast.weight)
        assert 0 < (fast(images) - expected).norm() < 5e-5 * expected.norm()


def test_winograd_works_in_and_after_inference_mode(switched):
    direct, images = nn.Conv2d(128, 136, 3).requires_grad_(False), torch.randn(50, 128, 9, 9, requires_grad=True)
    fast = switched(direct, "AVX2")
    with torch.inference_mode():
        assert torch.equal(switched(direct, "AVX2")(images), fast(images))
    found, expected = (torch.autograd.grad(layer(images).sum(), images)[0] for layer in (fast, direct))
    assert (found - expected).norm() < 5e-5 * expected.norm()


@pytest.mark.parametrize(("side", "padding"), [(side, p) for side in range(1, 17) for p in (0, 1) if side + 2 * p > 2])
def test_a_product_of_spectra_is_the_convolution(side, padding):
    torch.manual_seed(side)
    planes, weight = torch.randn(3, 4, side, side), torch.randn(5, 4, 3, 3)
    expected = nn.functional.conv2d(planes, weight, padding=padding)
    torch.testing.assert_close(fourier.convolve(planes, weight, padding), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("side", "padding"), [(1, 1), (2, 1), (5, 0), (7, 1), (8, 0), (11, 1), (16, 0)])
def test_spectra_in_bf16_stay_within_a_percent_of_fp32(side, padding, switched, monkeypatch):
    torch.manual_seed(side)
    direct = nn.Conv2d(128, 136, 3, padding=padding)
    fast = switched(direct, "AVX512", "avx512_bf16")
    images = torch.randn(120, 128, side, side).relu().requires_grad_()
    exact = output_and_gradients(direct, images)
    assert torch.equal(fast(images), exact[0])  # fp32 is left alone
    with torch.autocast("cpu"):
        assert all(torch.equal(fast(unusual), direct(unusual)) for unusual in (images[0], images[:0]))
    monkeypatch.delattr(nn.Conv2d, "forward")
    for found, expected in zip(output_and_gradients(fast, images, bf16=True), exact, strict=True):
        assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("vectors", ["AVX2", "AVX512"])
@pytest.mark.parametrize(
    "unusual", [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding_mode": "reflect"}, {"padding": (0, 1)}]
)
def test_other_convolutions_are_left_alone(vectors, unusual, switched):
    assert type(switched(nn.Conv2d(128, 128, 3, **{"padding": 1} | unusual), vectors, "avx512_bf16")) is nn.Conv2d


@torch.no_grad()
@pytest.mark.parametrize("shape", [(3, 65), (2, 7, 9), (1, 64), (100,)])
@pytest.mark.parametrize("bias", [True, False])
def test_a_linear_layer_as_a_convolution_gives_the_same(shape, bias, switched):
    plain, tokens = nn.Linear(24, 40, bias), torch.randn(24, *shape).movedim(0, -1)
    fast = switched(plain, "AVX512")
    assert type(fast) is not nn.Linear
    torch.testing.assert_close(fast(tokens).view(-1), plain(tokens).view(-1))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("rows", [1, 10, 64])
@pytest.mark.parametrize("bias", [True, False])
def test_a_wide_linear_layer_matches_the_plain_one(rows, bias, switched, monkeypatch):
    torch.manual_seed(rows)
    plain, inputs = nn.Linear(4099, 520, bias), torch.randn(4099, rows, requires_grad=True).T
    fast = switched(plain, "AVX2")
    exact = output_and_gradients(plain, inputs)
    for unusual in (inputs[:0], inputs[0], inputs[None]):
        assert torch.equal(fast(unusual), plain(unusual))
    penalties = (torch.autograd.grad(each(inputs).square().sum(), inputs, create_graph=True) for each in (fast, plain))
    found, expected = (
        torch.autograd.grad(penalty.square().sum(), each.weight)[0]
        for (penalty,), each in zip(penalties, (fast, plain), strict=True)
    )
    assert (found - expected).norm() < 1e-5 * expected.norm()
    monkeypatch.delattr(nn.Linear, "forward")
    for found, expected in zip(output_and_gradients(fast, inputs), exact, strict=True):
        assert (found - expected).norm() < 1e-5 * expected.norm()
    fast(inputs.detach()).sum().backward()  # as a first layer, whose upstream gradient has strides of zero
    torch.testing.assert_close(fast.weight.grad, inputs.sum(0).expand(520, -1), atol=1e-4, rtol=0)
