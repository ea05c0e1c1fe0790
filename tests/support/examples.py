"""Inputs and layers of odd sizes. They are drawn on the CPU, so every device sees the same."""

from typing import NamedTuple

import torch
from torch import nn

from svi_ext import Graph
from svi_ext.nn import SVIGCNConv, SVILinear

NODES = 37
RULES = ("svi", "backprop")
NORMS = (None, "train", "eval")
# The three ways in which a layer forms its product, with (in, out) widths that select them.
FORMS = {"linear": (19, 21), "aggregate_first": (19, 21), "transform_first": (35, 11)}


def edges(*pairs, device="cpu"):
    """An `edge_index` from (source, target) pairs."""
    return torch.tensor(pairs, dtype=torch.int64, device=device).view(-1, 2).T


def random_edges(num_nodes=NODES, num_edges=131, device="cpu"):
    """Directed and unsorted, with a duplicate edge, a doubled loop and an isolated last node."""
    drawn = torch.randint(num_nodes - 1, (2, num_edges - 4))
    edge_index = torch.cat([drawn, edges((0, 1), (0, 1), (2, 2), (2, 2))], 1)
    return edge_index[:, torch.randperm(num_edges)].to(device)


def random_weights(edge_index, dtype=torch.float64):
    return (torch.rand(edge_index.shape[1], dtype=dtype) + 0.5).to(edge_index.device)


def star_edges(leaves, device="cpu"):
    """Both directions between node 0 and each of the others."""
    inward = torch.stack([torch.arange(1, leaves + 1), torch.zeros(leaves, dtype=torch.int64)])
    return torch.cat([inward, inward.flip(0)], 1).to(device)


def features(*shape, device="cpu", dtype=torch.float64):
    return torch.randn(shape, dtype=torch.float64).to(device, dtype).requires_grad_()


def prepared(model, device, dtype=torch.float64, norm=None):
    """Moves biases and norms off their initial zeros and ones, which would hide mistakes."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith(("norm.weight", "running_var")):
                tensor.uniform_(0.5, 1.5)
            elif name.endswith(("bias", "running_mean")):
                tensor.uniform_(-0.5, 0.5)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.weight.data[0] *= -1
            module.train(norm != "eval")
    return model.to(device, dtype)


class Example(NamedTuple):
    layer: nn.Module
    x: torch.Tensor
    edge_index: torch.Tensor | None

    @property
    def graph(self):
        """The layer's arguments after `x`."""
        if self.edge_index is None:
            return ()
        return (Graph.from_edge_index(self.edge_index, self.x.shape[-2]),)


def example(
    form, device, dtype=torch.float64, *, activation="tanh", norm=None, batch=(), **options
):
    """One layer of a form in `FORMS`, with a norm in `NORMS`, and its inputs."""
    kind = SVILinear if form == "linear" else SVIGCNConv
    layer = kind(*FORMS[form], activation=activation, norm=norm and "batch", **options)
    return Example(
        prepared(layer, device, dtype, norm),
        features(*batch, NODES, FORMS[form][0], device=device, dtype=dtype),
        None if form == "linear" else random_edges(device=device),
    )
