"""The faster CPU kernels give torch's results, and never serve weights that have changed."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.functional import linear, scaled_dot_product_attention

import vlp as library
from data_pipelines.errors import InputError
from tests.support import runs
from vlp.encoders import cpu_kernels as kernels
from vlp.encoders.int8 import Int8Weights
from vlp.encoders.settings import BlockSettings
from vlp.encoders.transformer import FeedForward
from vlp.model import Model
from vlp.train.setup import starting_module

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(not kernels.has_onednn(), reason="needs oneDNN on x86")
needs_bf16 = pytest.mark.skipif(not kernels.has_bf16(), reason="needs bf16 instructions")
needs_vnni = pytest.mark.skipif(not kernels.has_vnni(), reason="needs VNNI")
PRECISIONS = ["fp32", pytest.param("bf16", marks=needs_bf16), pytest.param("int8", marks=needs_vnni)]
TOLERANCES = {"fp32": 1e-5, "bf16": 0.02, "int8": 0.04}


@pytest.fixture(autouse=True)
def on_amd(monkeypatch):
    monkeypatch.setattr(kernels, "is_amd", lambda: True)
    torch.manual_seed(0)


@pytest.fixture
def module():
    towers = (f"model.{tower}.{size}" for tower in ("image", "text") for size in ("width=256", "heads=4"))
    return starting_module(runs.tiny(*towers, "model.preprocess.size=112"))


@pytest.fixture
def images():
    return list(torch.randint(256, (3, 112, 112, 3), dtype=torch.uint8).numpy())


def error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


def operators_of(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = run()
    return result, {event.name for event in profile.events()}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_model_runs_on_the_kernels_and_follows_its_weights(module, images, precision):
    model = Model(module, precision)

    def exact():
        return module.encode_image(model.preprocess(images))

    before, operators = operators_of(lambda: model.embed_images(images))
    assert ("onednn::qlinear_pointwise" if precision == "int8" else "mkldnn::_linear_pointwise") in operators
    assert error(before, exact().detach()) < TOLERANCES[precision]
    assert torch.equal(before, model.embed_images(images))
    assert error(model.embed_images(images[1:2]), before[1:2]) < TOLERANCES[precision]

    weight = module.image.stack.blocks[0].mlp.down.weight
    weight.data.copy_(weight.data.flip(1) * 8)  # This leaves the version counter as it was.
    after = model.embed_images(images)
    assert error(after, exact().detach()) < TOLERANCES[precision] < error(after, before) / 4

    exact()[:, 0].sum().backward()
    assert weight.grad.any()
    assert torch.equal(copy.deepcopy(model).embed_images(images), after)
    torch.save(module.state_dict(), io.BytesIO())


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "quick_gelu"])
def test_the_fused_gelu_is_the_layers_own_and_leaves_hooks_working(activation):
    mlp, x = FeedForward(BlockSettings(width=256, heads=4, activation=activation)), 3 * torch.randn(64, 256)
    with torch.no_grad():
        expected = mlp.change(x)
        with kernels.cpu_kernels(CPU):
            actual, operators = operators_of(lambda: mlp.change(x))
            mlp.up.register_forward_hook(lambda _layer, _inputs, output: 0 * output)
            hooked = mlp.change(x)
    assert error(actual, expected) < 1e-5 and "aten::gelu" not in operators
    torch.testing.assert_close(hooked, mlp.down.bias.expand(64, -1))


def test_any_strides_work_and_gradients_are_left_to_torch():
    x, weight, bias = torch.randn(256, 8, 32).permute(2, 1, 0), torch.randn(256, 256).T, torch.randn(512)[::2]
    with kernels.cpu_kernels(CPU):
        assert linear(x, weight.clone().requires_grad_()).grad_fn
        with torch.no_grad():
            actual = linear(x, weight, bias=bias)
    assert error(actual, linear(x, weight, bias)) < 1e-5


@needs_bf16
@pytest.mark.parametrize("options", [{}, {"scale": 0.05}, {"is_causal": True}, {"attn_mask": torch.eye(200).bool()}])
def test_bf16_attention(options):
    parts = torch.randn(3, 2, 4, 200, 64).bfloat16()
    with torch.no_grad(), kernels.cpu_kernels(CPU):
        actual = scaled_dot_product_attention(*parts, **options)
    assert error(actual, scaled_dot_product_attention(*parts.float(), **options)) < 0.01


@needs_vnni
def test_int8_withstands_huge_channels_huge_tokens_and_zeros():
    layers, x = nn.Sequential(nn.Linear(256, 256, bias=False)), torch.randn(2, 20, 256)
    x[..., 7] *= 100
    x[0, 0] *= 1000
    x[0, 1] = 0
    with torch.no_grad():
        layers[0].weight[:, 7] /= 100
        with kernels.cpu_kernels(CPU, Int8Weights(layers)):
            actual = layers(x)
        assert 1e-3 < error(actual[1], layers(x)[1]) < 0.07
    assert not actual[0, 1].any()


def test_int8_is_refused_where_it_cannot_run(monkeypatch):
    with pytest.raises(InputError, match=r"only on a CPU.*bf16"):
        library.load("never-read", device="meta", precision="int8")
    monkeypatch.setattr(kernels, "has_vnni", lambda: False)
    with pytest.raises(InputError, match=r"VNNI.*fp32"):
        library.load("never-read", device="cpu", precision="int8")
