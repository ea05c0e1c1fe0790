"""Kernels read raw memory, so a saved tensor must come back as it was saved."""

import pytest
import torch
from support.compare import assert_close
from torch.autograd.graph import saved_tensors_hooks

import svi_ext
from svi_ext.nn import SVIConv2d, SVIGCNConv, SVILinear

EDGES = torch.tensor([[0, 1, 2], [1, 2, 4]])


def forward(kind):
    x = torch.randn(5, 4, requires_grad=True)
    if kind == "aggregate":
        graph = svi_ext.Graph.from_edge_index(EDGES, 5, torch.ones(3, requires_grad=True))
        return None, x, svi_ext.aggregate(x, graph)
    layer, *inputs = {
        "linear": (SVILinear(4, 3, activation="tanh"), x),
        "normed linear": (SVILinear(4, 3, activation="tanh", norm="batch"), x),
        "gcn": (SVIGCNConv(4, 3, activation="tanh"), x, EDGES),
        "conv": (SVIConv2d(1, 3, 2, activation="tanh"), x[None, None]),
    }[kind]
    return layer, x, layer(*inputs)


LAYERS = ["linear", "normed linear", "gcn", "conv"]


@pytest.mark.parametrize("kind", LAYERS)
def test_converting_a_layer_before_its_backward_is_an_error(kind):
    layer, _, y = forward(kind)
    layer.double()
    with pytest.raises(RuntimeError, match=r"saved as .*float32.* came back as .*float64"):
        y.sum().backward()


@pytest.mark.parametrize("kind", [*LAYERS, "aggregate"])
def test_hooks_must_restore_the_dtype_but_not_the_strides(kind):
    def gradient(pack):
        torch.manual_seed(0)
        with saved_tensors_hooks(pack, lambda tensor: tensor):
            _, x, y = forward(kind)
        return torch.autograd.grad(y, x, torch.randn_like(y))[0]

    assert_close(gradient(lambda t: torch.stack([t, t], -1)[..., 0]), gradient(lambda t: t))
    with pytest.raises(RuntimeError, match=r"came back as .*bfloat16"):
        gradient(lambda t: t.bfloat16() if t.dtype == torch.float32 else t)
