"""One forward and backward pass, on a fused model and on the oracle."""

import torch

from support import oracle
from support.compare import assert_all_close
from svi_ext import Graph


def cotangent_like(y):
    """Fixed for a shape, and exact in every dtype."""
    generator = torch.Generator().manual_seed(1)
    return (torch.randint(-64, 65, y.shape, generator=generator) / 64).to(y)


def linear_loss(y):
    return (y * cotangent_like(y)).sum()


def results(model, y, **inputs):
    """Copies of all that a step leaves behind: the output, the buffers and every gradient."""
    leaves = {**inputs, **dict(model.named_parameters())}
    found = {"output": y, **dict(model.named_buffers())}
    for name, leaf in leaves.items():
        if isinstance(leaf, torch.Tensor) and leaf.grad is not None:
            found[f"{name}.grad"] = leaf.grad
    return {name: tensor.detach().clone() for name, tensor in found.items()}


def step(model, x, *graph, loss=linear_loss, forward=None, edge_weight=None):
    """`forward` stands in for `model(...)`; `edge_weight` is the leaf behind `graph`'s weights."""
    model.zero_grad()
    for leaf in (x, edge_weight):
        if isinstance(leaf, torch.Tensor):
            leaf.grad = None
    y = (model if forward is None else forward)(x, *graph)
    loss(y).backward()
    return results(model, y, x=x, edge_weight=edge_weight)


def oracle_step(
    model, x, edge_index=None, edge_weight=None, *, loss=linear_loss, masks=(), **options
):
    """What `step` should return. Call it first, since a step moves the running statistics."""
    twin, x, matrix = oracle.twin_of(model), oracle.leaf_like(x), None
    if edge_weight is not None:
        edge_weight = oracle.leaf_like(edge_weight)
    if edge_index is not None:
        matrix = oracle.adjacency(edge_index, x.shape[-2], edge_weight, **options)
    y = oracle.backward(twin, x, matrix, loss, masks)
    return results(twin, y, x=x, edge_weight=edge_weight)


def assert_step_matches_oracle(
    model, x, edge_index=None, edge_weight=None, *, loss=linear_loss, forward=None, **options
):
    """`options` are those of `Graph.from_edge_index`. Returns the step's results."""
    want = oracle_step(model, x, edge_index, edge_weight, loss=loss, **options)
    graph = []
    if edge_index is not None:
        graph = [Graph.from_edge_index(edge_index, x.shape[-2], edge_weight, **options)]
    got = step(model, x, *graph, loss=loss, forward=forward, edge_weight=edge_weight)
    assert_all_close(got, want)
    return got
