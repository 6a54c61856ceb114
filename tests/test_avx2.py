import random
import sys
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from helpers import assert_same_run, output_and_gradients, switched, weights
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

if sys.platform != "linux":
    pytest.skip("these kernels run on Linux alone", allow_module_level=True)

from classlab.hardware import threads
from classlab.models.kernels.avx2 import convolution, descent, pooled, winograd
from classlab.models.kernels.avx2.product import in_strips, pack, products


def among_nans(*shape):
    """A kernel that reads past it gives NaN, and one that writes past it leaves a number."""
    around = torch.full([side + 2 for side in shape], torch.nan)
    return around, around[(slice(1, -1),) * len(shape)].normal_()


@pytest.mark.parametrize("add", [False, True])
def test_products_are_bmm_and_keep_within_their_tensors(add):
    torch.manual_seed(0)
    draw = random.Random(0).randint
    for rows in range(1, 30):
        count, depth, columns = draw(1, 20), draw(1, 40), 16 * draw(1, 4)
        left = among_nans(count, rows, depth)[1] if rows % 2 else among_nans(count, depth, rows)[1].mT
        (_, right), (around, out) = among_nans(count, depth, columns), among_nans(count, rows, columns)
        expected = left @ right + add * out
        strips = in_strips(right) if rows % 3 else pack(right)
        torch.testing.assert_close(products(left, strips, out, add), expected)
        assert around.isfinite().sum() == out.numel()


@pytest.mark.parametrize("tile", range(2, 9))
@pytest.mark.parametrize("padding", [0, 1])
def test_winograd_is_the_convolution_for_any_side_and_batch(tile, padding):
    torch.manual_seed(tile)
    for side in range(3 - 2 * padding, 20):
        direct = nn.Conv2d(16, 32, 3, padding=padding, bias=False)
        images = torch.randn(int(torch.randint(1, 80, ())), 16, side, side, requires_grad=True)
        settings = tile, padding, side + 2 * padding - 2, None
        outputs = winograd.Convolution.apply(images, direct.weight, *settings), direct(images)
        upstream = torch.randn_like(outputs[1])
        ours, theirs = ([each, *torch.autograd.grad(each, [images, direct.weight], upstream)] for each in outputs)
        for found, expected in zip(ours, theirs, strict=True):
            assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("constant", ["images", "weight"])
def test_winograd_passes_gradients_to_whichever_wants_them(constant):
    torch.manual_seed(0)
    direct = nn.Conv2d(128, 144, 3, bias=False).requires_grad_(constant != "weight")
    images = torch.randn(80, 128, 12, 12, requires_grad=constant != "images")
    found, expected = (
        torch.autograd.grad(layer(images).relu_().square().sum(), layer.weight if constant == "images" else images)[0]
        for layer in (switched(direct), direct)
    )
    assert 0 < (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(("count", "side"), [(300, 4), (100, 5), (80, 6), (50, 7), (40, 14), (8, 32)])
def test_a_winograd_layer_matches_the_direct_one(count, side, monkeypatch):
    torch.manual_seed(side)
    direct = nn.Conv2d(128, 144, 3, padding=1)
    fast = switched(direct)
    images = torch.randn(count, 128, side, side, requires_grad=True)
    exact = output_and_gradients(direct, images)
    with torch.no_grad():
        assert torch.equal(fast(images[:1, :, :, :3]), direct(images[:1, :, :, :3]))  # oblongs are left alone
    monkeypatch.delattr(nn.Conv2d, "forward")
    for found, expected in zip(output_and_gradients(fast, images), exact, strict=True):
        assert (found - expected).norm() < 5e-5 * expected.norm()


@pytest.mark.parametrize(("size", "stride"), [(2, 1), (5, 1), (3, 2), (4, 2), (5, 2), (7, 2), (4, 3), (11, 4)])
def test_winograd_takes_any_filter_stride_and_padding(size, stride, monkeypatch):
    torch.manual_seed(size)
    draw = random.Random(size * stride)
    monkeypatch.setattr(convolution, "_cheapest", lambda *_: 4)
    for padding in range(size + 2):
        direct = nn.Conv2d(draw.choice([1, 3, 8, 16, 20]), 16, size, stride, padding)
        side = max(size - 2 * padding, 1) + draw.randint(0, 14)
        images = torch.randn(draw.randint(1, 5), direct.in_channels, side, side, requires_grad=True)
        exact, curvature = output_and_gradients(direct, images), second_derivative(direct, images)
        with mock.patch.object(nn.Conv2d, "forward", None):
            ours = [*output_and_gradients(switched(direct), images), second_derivative(switched(direct), images)]
        for found, expected in zip(ours, [*exact, curvature], strict=True):
            assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(("size", "stride", "padding"), [(1, 1, 0), (1, 2, 0), (2, 2, 0), (3, 2, 1), (5, 1, 3)])
def test_the_weights_gradient_from_patches_is_pytorchs(size, stride, padding, monkeypatch):
    torch.manual_seed(size)
    direct = nn.Conv2d(260, 70, size, stride, padding)
    images = torch.randn(9, 260, 13, 10, requires_grad=True)
    exact, fast = output_and_gradients(direct, images), switched(direct)
    monkeypatch.delattr(nn.Conv2d, "forward")
    for found, expected in zip(output_and_gradients(fast, images), exact, strict=True):
        assert (found - expected).norm() < 1e-5 * expected.norm()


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
def test_transformed_weights_are_never_kept_past_a_change(change):
    fast, images = switched(nn.Conv2d(128, 144, 3, bias=False)), torch.randn(50, 128, 9, 9)
    with torch.no_grad():
        fast(images)
        change(fast)
        expected = nn.functional.conv2d(images, fast.weight)
        assert 0 < (fast(images) - expected).norm() < 5e-5 * expected.norm()


def test_winograd_works_in_and_after_inference_mode():
    direct, images = nn.Conv2d(128, 144, 3).requires_grad_(False), torch.randn(50, 128, 9, 9, requires_grad=True)
    fast = switched(direct)
    with torch.inference_mode():
        assert torch.equal(switched(direct)(images), fast(images))
    found, expected = (torch.autograd.grad(layer(images).sum(), images)[0] for layer in (fast, direct))
    assert (found - expected).norm() < 5e-5 * expected.norm()


@pytest.mark.parametrize("rows", [2, 10, 32])
@pytest.mark.parametrize("bias", [True, False])
def test_a_wide_linear_layer_matches_the_plain_one(rows, bias, monkeypatch):
    torch.manual_seed(rows)
    plain, inputs = nn.Linear(4112, 576, bias), torch.randn(4112, rows, requires_grad=True).T
    fast = switched(plain)
    exact = output_and_gradients(plain, inputs)
    for unusual in (inputs[:0], inputs[0], inputs[None]):
        assert torch.equal(fast(unusual), plain(unusual))
    monkeypatch.delattr(nn.Linear, "forward")
    for found, expected in zip(output_and_gradients(fast, inputs), exact, strict=True):
        assert (found - expected).norm() < 1e-5 * expected.norm()
    fast(inputs.detach()).relu_()
    fast(inputs.detach()).sum().backward()  # as a first layer, whose upstream gradient has strides of zero
    torch.testing.assert_close(fast.weight.grad, inputs.sum(0).expand(576, -1), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("use", "settings", "early"),
    [
        (lambda layer, rows: layer(rows), {}, True),
        (lambda layer, rows: layer(rows), {"weight_decay": 0.1}, True),
        (lambda layer, rows: layer(layer(rows[:3]).repeat(1, 8)), {}, True),
        (lambda layer, rows: layer(rows) + layer.weight.mean(), {}, False),
        (lambda layer, rows: layer.weight.register_hook(torch.neg) and layer(rows), {}, False),
        (lambda layer, rows: layer(rows), {"nesterov": True}, False),
        (lambda layer, rows: layer(rows), {"dampening": 0.5}, False),
        (lambda layer, rows: layer(rows), {"maximize": True}, False),
        (lambda layer, rows: layer(rows), {"momentum": 0}, False),
    ],
)
def test_a_wide_layer_descends_as_sgd_would_have_it(use, settings, early):
    torch.manual_seed(0)
    plain = nn.Linear(4096, 512)
    fast, start, batches = switched(plain), plain.weight.detach().clone(), torch.randn(4, 10, 4096)
    for layer, context in ((plain, nullcontext), (fast, descent.descending)):
        optimizer = torch.optim.SGD(layer.parameters(), **{"momentum": 0.9} | settings)
        for step, rows in enumerate(batches, 1):
            optimizer.param_groups[0]["lr"] = 0.1 / step
            optimizer.zero_grad()
            loss = use(layer, rows).square().mean()
            with context(optimizer):
                loss.backward()
            optimizer.step()
    assert (fast.weight.grad is None) == early
    assert (fast.weight - plain.weight).norm() < 1e-4 * (plain.weight - start).norm()


def test_a_run_with_early_updates_resumes_exactly_and_ends_as_one_without(train, cli, interrupt, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    overrides = ["model=simple_cnn", "optimizer=sgd", "optimizer.lr=0.003", "data.batch_size=10", "data.limit=50"]
    with mock.patch.object(descent, "run", wraps=descent.run) as updates:
        whole = train(*overrides, name="whole")
    assert updates.call_count == 9  # of ten steps; the first makes the momentum
    interrupt(3)
    train(*overrides, code=143)
    cli("train", "resume=run")
    assert_same_run(whole, "run")
    monkeypatch.setattr(descent, "descending", nullcontext)
    torch.testing.assert_close(weights(train(*overrides, name="plain")), weights(whole), atol=1e-5, rtol=0)


def whole_numbers(network, *shape):
    """Their sums are exact in any order, so pools often tie, and must pick the same pixel as PyTorch's."""
    for parameter in network.parameters():
        parameter.data.random_(-2, 3)
    return torch.empty(shape).random_(-1, 2).requires_grad_()


@pytest.mark.parametrize(
    ("channels", "size"), [(2, 1), (1, 3), (1, 5), (2, 4), (3, 2), (3, 3), (3, 5), (3, 7), (6, 5), (16, 5), (40, 5)]
)
def test_a_pooled_convolution_matches_the_two_layers(channels, size):
    torch.manual_seed(size)
    draw = random.Random(channels * size)
    for outputs in (1, 6, 16, 35, 100):
        conv = nn.Conv2d(channels, outputs, size, padding=draw.randint(0, 3), bias=draw.random() < 0.7)
        plain = nn.Sequential(conv, *draw.sample([nn.MaxPool2d(2), nn.ReLU(inplace=True)], 2))
        images = whole_numbers(plain, draw.randint(1, 9), channels, *(size + draw.randint(1, 9) for _ in range(2)))
        exact = output_and_gradients(plain, images)
        with mock.patch.object(nn.MaxPool2d, "forward", None):
            torch.testing.assert_close(output_and_gradients(switched(plain), images), exact, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("frozen", ["weight", "bias"])
def test_a_pooled_convolution_with_many_pools_may_be_partly_frozen(frozen):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Conv2d(3, 40, 3), nn.MaxPool2d(2), nn.ReLU())
    images = whole_numbers(plain, 2, 3, 50, 60)
    getattr(plain[0], frozen).requires_grad_(False)
    upstream = torch.empty(2, 40, 24, 29).random_(-2, 3)
    found, expected = (
        torch.autograd.grad(each(images), [images, each[0].bias if frozen == "weight" else each[0].weight], upstream)
        for each in (switched(plain), plain)
    )
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_a_hook_on_a_relu_after_pooling_is_called():
    plain, images = nn.Sequential(nn.Conv2d(3, 16, 3), nn.MaxPool2d(2), nn.ReLU()), torch.randn(2, 3, 8, 8)
    fast, seen = switched(plain), []
    fast[2].register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    torch.testing.assert_close([fast(images), *seen], [plain(images), plain[:2](images)])


@pytest.mark.parametrize("after", [nn.Identity(), nn.ReLU()])
def test_a_pooled_convolution_passes_on_nan_and_infinity(after):
    plain = nn.Sequential(nn.Conv2d(3, 16, 3), nn.MaxPool2d(2), after)
    images = whole_numbers(plain, 4, 3, 12, 12).detach()
    images[0, 0, 0, 0], images[1, 1, 5, 6], images[2, 2, 3, 3] = torch.nan, torch.nan, torch.inf
    found, expected = switched(plain)(images), plain(images)
    expected[2, :, :2, :2][found[2, :, :2, :2].isnan()] = (
        torch.nan
    )  # the pools that see it subtract infinity from itself
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("size", range(2, 9))
def test_pools_of_a_flat_region_tie_and_others_are_close(size):
    torch.manual_seed(size)
    plain = nn.Sequential(nn.Conv2d(3, 20, size), nn.MaxPool2d(2))
    images = torch.randn(2, 3, 21, 23)
    images[0] = torch.randn(3, 1, 1)
    exact = output_and_gradients(plain, images.requires_grad_())
    with mock.patch.object(nn.MaxPool2d, "forward", None):
        for found, expected in zip(output_and_gradients(switched(plain), images), exact, strict=True):
            assert (found - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize(
    "layers",
    [
        *(
            [nn.Conv2d(4, 16, **{"kernel_size": 3} | unusual), nn.MaxPool2d(2)]
            for unusual in (
                {"stride": 2},
                {"dilation": 2},
                {"groups": 2},
                {"padding": 1, "padding_mode": "reflect"},
                {"padding": (0, 1)},
                {"padding": "same"},
                {"kernel_size": (3, 5)},
            )
        ),
        *(
            [nn.Conv2d(4, 16, 3), pool]
            for pool in (
                nn.MaxPool2d(3, 2),
                nn.MaxPool2d(2, 1),
                nn.MaxPool2d(2, padding=1),
                nn.MaxPool2d(2, dilation=2),
                nn.MaxPool2d(2, ceil_mode=True),
                nn.MaxPool2d(2, return_indices=True),
                nn.AvgPool2d(2),
            )
        ),
        [nn.Conv2d(4, 16, 3), nn.GELU(), nn.MaxPool2d(2)],
        [nn.Conv2d(4, 16, 3), nn.ReLU()],
        [nn.MaxPool2d(2)],
    ],
    ids=str,
)
def test_other_chains_are_left_alone(layers, monkeypatch):
    plain, images = nn.Sequential(*layers), torch.randn(2, 4, 13, 13)
    monkeypatch.setattr(pooled.Pooled, "apply", None)
    torch.testing.assert_close(switched(plain)(images), plain(images), atol=0, rtol=0)


def test_a_hook_sees_what_it_would_have_seen():
    plain, images = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2)), torch.randn(2, 3, 8, 8)
    for index in range(3):
        fast, seen = switched(plain), []
        fast[index].register_forward_hook(lambda _, __, output, seen=seen: seen.append(output))
        fast(images)
        torch.testing.assert_close(seen, [plain[: index + 1](images)])


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Sequential(nn.Conv2d(3, 16, 5), nn.MaxPool2d(2)), (2, 2, 12, 12)),
        (nn.Sequential(nn.Conv2d(3, 16, 5), nn.MaxPool2d(2)), (2, 3, 12, 5)),
        (nn.Sequential(nn.Conv2d(3, 16, 5), nn.MaxPool2d(2)).half(), (2, 3, 12, 12)),
        (nn.Conv2d(128, 128, 3), (80, 64, 12, 12)),
        (nn.Conv2d(128, 128, 3), (80, 128, 2, 2)),
        (nn.Conv2d(128, 128, 3).half(), (80, 128, 12, 12)),
        (nn.Conv2d(128, 128, 3, 2), (80, 128, 2, 2)),
        (nn.Linear(4096, 512), (2, 2048)),
    ],
)
def test_input_that_does_not_fit_gets_pytorchs_error(layer, shape):
    with pytest.raises(RuntimeError) as expected:
        layer(torch.zeros(shape))
    with pytest.raises(RuntimeError) as found:
        switched(layer)(torch.zeros(shape))
    assert str(found.value) == str(expected.value)


@pytest.mark.parametrize(("size", "tile"), [(3, 2), (3, 7), (5, 2), (7, 3)])
def test_overlapping_tiles_add_up_alike_on_any_threads(size, tile):
    torch.manual_seed(size)
    images, weight = torch.randn(2, 16, 41, 41, requires_grad=True), torch.randn(16, 16, size, size)
    output = winograd.Convolution.apply(images, weight, tile, 1, 44 - size, None)
    upstream, found = torch.randn_like(output), []
    for count in (1, 2, 7) * 5:
        with threads(count):
            found += torch.autograd.grad(output, images, upstream, retain_graph=True)
    expected = nn.functional.conv_transpose2d(upstream, weight, padding=1)
    assert (found[0] - expected).norm() < 1e-4 * expected.norm()
    assert all(torch.equal(each, found[0]) for each in found)


def test_threads_do_not_change_what_the_kernels_give():
    torch.manual_seed(0)
    convolutions = nn.Conv2d(3, 128, 5, bias=False), nn.MaxPool2d(2), nn.Conv2d(128, 128, 3, bias=False)
    fast, images = switched(nn.Sequential(*convolutions)), torch.randn(50, 3, 22, 22, requires_grad=True)
    results = []
    for count in (1, 2, 7):
        with threads(count):
            results.append(output_and_gradients(fast, images))
    torch.testing.assert_close(results[1:], [results[0]] * 2, atol=0, rtol=0)


LAYERS = {
    "pooled": (lambda: nn.Sequential(nn.Conv2d(3, 16, 5, padding=1), nn.MaxPool2d(2)), (4, 3, 24, 24)),
    "rectified": (lambda: nn.Sequential(nn.Conv2d(3, 16, 5), nn.ReLU(), nn.MaxPool2d(2)), (4, 3, 24, 24)),
    "winograd": (lambda: nn.Conv2d(64, 64, 3, padding=1), (16, 64, 8, 8)),
    "strided": (lambda: nn.Conv2d(32, 64, 3, 2, 1), (16, 32, 32, 32)),
    "patches": (lambda: nn.Conv2d(256, 64, 1), (2, 256, 4, 4)),
    "wide": (lambda: nn.Linear(4096, 512), (4, 4096)),
}


def second_derivative(layer, inputs):
    (slope,) = torch.autograd.grad(layer(inputs).square().sum(), inputs, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), next(layer.parameters()))[0]


def gradient_of_zeros(layer, inputs):
    return torch.autograd.grad(layer(inputs).sgn().sum(), inputs)[0]


def batched_gradients(layer, inputs):
    return torch.autograd.functional.jacobian(lambda each: layer(each).flatten()[:3], inputs, vectorize=True)


def functional_gradient(layer, inputs):
    return torch.func.grad(lambda each: layer(each).sum())(inputs)


def compressed_activations(layer, inputs):
    def pack(tensor):
        return tensor.bfloat16().float() if tensor.is_floating_point() else tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        return torch.autograd.grad(layer(inputs).sum(), next(layer.parameters()))[0]


def forward_derivative(layer, inputs):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(inputs, inputs))).tangent


def traced(layer, inputs):
    with torch.no_grad():
        return make_fx(layer)(inputs)(inputs * 3)


def lazily_negated(layer, inputs):
    output = layer(inputs)
    return torch.autograd.grad(output, inputs, torch._neg_view(torch.ones_like(output)))[0]


def another_default_device(layer, inputs):
    with torch.device("meta"):
        return layer(inputs)


def operation_count(layer, inputs):
    with FlopCounterMode(display=False) as counter:
        layer(inputs)
    return torch.tensor(float(counter.get_total_flops()))


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # PyTorch's own forward derivatives call it
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(
    "tool",
    [
        second_derivative,
        gradient_of_zeros,
        batched_gradients,
        functional_gradient,
        compressed_activations,
        forward_derivative,
        traced,
        lazily_negated,
        another_default_device,
        operation_count,
    ],
)
def test_pytorchs_tools_give_the_same(kind, tool):
    torch.manual_seed(0)
    make, shape = LAYERS[kind]
    plain, inputs = make(), torch.randn(shape, requires_grad=True)
    found, expected = tool(switched(plain), inputs), tool(plain, inputs)
    assert type(switched(plain)(inputs).grad_fn) is not type(plain(inputs).grad_fn)
    assert (found - expected).norm() <= 1e-4 * expected.norm()


def test_a_layer_that_is_used_twice_counts_once_for_each_use():
    torch.manual_seed(0)
    plain, images = nn.Sequential(*[nn.Conv2d(4, 4, 3), nn.MaxPool2d(2)] * 2), torch.randn(2, 4, 14, 14)
    for create_graph in (False, True):
        found, expected = (
            torch.autograd.grad(each(images).sum(), each[0].weight, create_graph=create_graph)
            for each in (switched(plain), plain)
        )
        torch.testing.assert_close(found, expected)


def test_a_replaced_forward_is_called():
    fast = switched(nn.Sequential(nn.Conv2d(3, 16, 3), nn.MaxPool2d(2)))
    fast[0].forward = torch.ones_like
    assert torch.equal(fast(torch.randn(2, 3, 8, 8)), torch.ones(2, 3, 4, 4))
