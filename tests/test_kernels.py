import pytest
import torch
from helpers import output_and_gradients, switched
from torch import nn

from classlab.models.kernels import fourier


@pytest.mark.parametrize(("side", "padding"), [(side, p) for side in range(1, 17) for p in (0, 1) if side + 2 * p > 2])
def test_a_product_of_spectra_is_the_convolution(side, padding):
    torch.manual_seed(side)
    planes, weight = torch.randn(3, 4, side, side), torch.randn(5, 4, 3, 3)
    expected = nn.functional.conv2d(planes, weight, padding=padding)
    torch.testing.assert_close(fourier.convolve(planes, weight, padding), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("side", "padding"), [(1, 1), (2, 1), (5, 0), (7, 1), (8, 0), (11, 1), (16, 0)])
def test_spectra_in_bf16_stay_within_a_percent_of_fp32(side, padding, monkeypatch):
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
    "unusual", [{"stride": (2, 1)}, {"dilation": 2}, {"groups": 2}, {"padding_mode": "reflect"}, {"padding": (0, 1)}]
)
def test_other_convolutions_are_left_alone(vectors, unusual):
    assert type(switched(nn.Conv2d(128, 128, 3, **{"padding": 1} | unusual), vectors, "avx512_bf16")) is nn.Conv2d


def test_spectra_leave_strided_convolutions_alone():
    assert type(switched(nn.Conv2d(128, 128, 3, stride=2, padding=1), "AVX512", "avx512_bf16")) is nn.Conv2d


@pytest.mark.parametrize("vectors", ["AVX2", "AVX512", "DEFAULT"])
@pytest.mark.parametrize(("channels", "groups", "stride"), [(3, 1, 2), (7, 1, 2), (12, 2, (3, 2)), (48, 48, 2)])
def test_a_strided_1x1_convolution_of_few_channels_gets_the_right_gradients(vectors, channels, groups, stride):
    torch.manual_seed(0)
    plain, images = nn.Conv2d(channels, 48, 1, stride, groups=groups), torch.randn(16, channels, 56, 56)
    fast = switched(plain, vectors).to(memory_format=torch.channels_last)
    ours = output_and_gradients(fast, images.contiguous(memory_format=torch.channels_last).requires_grad_())
    for found, expected in zip(ours, output_and_gradients(plain, images.requires_grad_()), strict=True):
        assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize("shape", [(3, 20, 5, 7), (3, 1, 5, 7), (3, 20, 1, 1), (0, 4, 2, 2), (3, 20, 5), (9,)])
def test_gelu_gives_the_same_values_in_the_same_layout(approximate, shape):
    torch.manual_seed(0)
    plain, inputs = nn.GELU(approximate), 4 * torch.randn(shape)
    inputs = inputs.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else inputs
    found, expected = (output_and_gradients(each, inputs.requires_grad_()) for each in (switched(plain), plain))
    torch.testing.assert_close(found, expected)
    assert found[0].is_contiguous(memory_format=torch.channels_last) == (len(shape) == 4)
    assert type(switched(plain)) is not nn.GELU


@torch.no_grad()
@pytest.mark.parametrize("shape", [(3, 65), (2, 7, 9), (1, 64), (100,)])
@pytest.mark.parametrize("bias", [True, False])
def test_a_linear_layer_as_a_convolution_gives_the_same(shape, bias):
    plain, tokens = nn.Linear(24, 40, bias), torch.randn(24, *shape).movedim(0, -1)
    fast = switched(plain, "AVX512")
    assert type(fast) is not nn.Linear
    torch.testing.assert_close(fast(tokens).view(-1), plain(tokens).view(-1))
