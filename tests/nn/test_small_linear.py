"""The short cut for small linear layers. The oracle tests of `SVILinear` pass through it too."""

import pytest
import torch
from support.compare import assert_all_equal
from support.oracle import ACTIVATIONS
from support.steps import step
from torch.fx.experimental.proxy_tensor import make_fx

import svi_ext
from svi_ext import _backends
from svi_ext.nn import SVILinear, _linear

pytestmark = pytest.mark.skipif(
    _backends.instruction_set() not in ("avx2", "avx512"), reason="needs our own dense kernels"
)


def takes_short_cut(y):
    return "SmallLinear" in y.grad_fn.name()


@pytest.mark.parametrize("rule", ["svi", "backprop"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_it_equals_the_general_layer_bit_for_bit(activation, rule, monkeypatch):
    layer = svi_ext.set_rule(SVILinear(19, 7, activation=activation), rule)
    x = torch.randn(13, 19, requires_grad=True)
    assert takes_short_cut(layer(x))
    short = step(layer, x)
    monkeypatch.setattr(_linear, "small_linear", lambda *_: None)
    assert not takes_short_cut(layer(x))
    assert_all_equal(short, step(layer, x))


def test_it_yields_to_another_back_end_and_to_tracers():
    layer, (x, other) = SVILinear(5, 3, activation="relu"), torch.randn(2, 4, 5)
    with svi_ext.use_backend("reference"):
        assert not takes_short_cut(layer(x))
    with torch.no_grad():
        assert torch.equal(make_fx(layer)(x)(other), layer(other))


def test_parameters_of_other_strides_give_the_same():
    layer, x = SVILinear(5, 3, activation="tanh"), torch.randn(4, 5, requires_grad=True)
    want = step(layer, x)
    layer.weight.data = layer.weight.data.T.contiguous().T
    layer.bias.data = layer.bias.data.repeat_interleave(2)[::2]
    assert_all_equal(step(layer, x), want)
