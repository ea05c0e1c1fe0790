"""A layer that is given an `edge_index` plans it once, and never serves a stale plan."""

import pytest
import torch
from support.compare import assert_all_close
from support.examples import NODES, example, features, random_edges, random_weights
from support.steps import oracle_step, step

from svi_ext._graph.structure import Structure


@pytest.fixture(params=[False, True], ids=["uncached", "cached"])
def case(request, device):
    return example("aggregate_first", device, cached=request.param)


def assert_current(layer, x, edge_index, weights=None, **options):
    want = oracle_step(layer, x, edge_index, weights, **options)
    assert_all_close(step(layer, x, edge_index, weights, edge_weight=weights), want)


def test_a_second_graph_of_the_same_size(case, device):
    layer, x, edge_index = case
    for each in (edge_index, random_edges(device=device), edge_index):
        assert_current(layer, x, each)


def test_the_same_edges_with_more_nodes(case, device):
    layer, x, edge_index = case
    assert_current(layer, x, edge_index)
    assert_current(layer, features(NODES + 3, x.shape[1], device=device), edge_index)


@pytest.mark.parametrize("way", ["in_place", "unversioned"])
def test_edges_and_weights_changed_in_place(case, device, way):
    def alias(tensor):
        if way == "in_place":
            return tensor
        return tensor.numpy() if device.type == "cpu" else tensor.data

    layer, x, edge_index = case
    weights = random_weights(edge_index)
    assert_current(layer, x, edge_index, weights)
    alias(edge_index)[0, 5] = NODES - 1
    assert_current(layer, x, edge_index, weights)
    alias(weights)[5] = 9
    assert_current(layer, x, edge_index, weights)


def test_weights_come_and_go(case):
    layer, x, edge_index = case
    fixed, learnable = random_weights(edge_index), random_weights(edge_index).requires_grad_()
    for weights in (None, fixed, learnable, learnable, fixed, None, learnable, None):
        assert_current(layer, x, edge_index, weights)


def test_an_option_changed_after_the_first_call(case):
    layer, x, edge_index = case
    assert_current(layer, x, edge_index)
    layer.improved = True
    assert_current(layer, x, edge_index, improved=True)


def test_a_plan_from_inference_mode_serves_training(case):
    layer, x, edge_index = case
    with torch.inference_mode():
        layer(x, edge_index)
    assert_current(layer, x, edge_index)
    assert_current(layer, x, edge_index, random_weights(edge_index).requires_grad_())


def test_equal_edges_are_sorted_once(case, monkeypatch):
    layer, x, edge_index = case
    assert_current(layer, x, edge_index)
    monkeypatch.delattr(Structure, "of")
    assert_current(layer, x, edge_index.clone(), random_weights(edge_index))
