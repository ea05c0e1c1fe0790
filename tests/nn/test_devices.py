import pytest
import torch
from support.compare import assert_all_equal
from support.examples import FORMS, NODES, example, features, random_edges
from support.steps import assert_step_matches_oracle, step

from svi_ext import Graph, aggregate
from svi_ext.models import GCN


@pytest.mark.parametrize("stray", ["x", "graph", "edge_index", "weights", "lin", "norm"])
def test_mixed_devices_are_an_error(device, backends_run, stray):
    other = "meta" if device.type == "cpu" else "cpu"
    layer, x, edge_index = example("aggregate_first", device, norm="train")
    graph, weights = Graph.from_edge_index(edge_index, NODES), None
    if stray == "x":
        x = x.to(other)
    elif stray == "graph":
        graph = graph.to(other)
    elif stray == "edge_index":
        graph = edge_index.to(other)
    elif stray == "weights":
        weights = torch.ones(graph.num_edges, device=other)
    else:
        getattr(layer, stray).to(other)
    backends_run.clear()
    with pytest.raises(ValueError, match=r"is on \S+ but .* is on \S+; move one"):
        layer(x, graph, weights)
    assert not backends_run


def test_meta_tensors_give_shapes():
    graph = Graph.from_edge_index(random_edges(), NODES).to("meta")
    model = GCN(35, 19, 5, norm="batch", dropout=0.5).to("meta")
    x = features(3, NODES, 35, device="meta", dtype=torch.float32)
    y = aggregate(model(x, graph), graph)
    y.sum().backward()
    assert (y.shape, x.grad.shape) == ((3, NODES, 5), x.shape)


@pytest.mark.parametrize("form", FORMS)
def test_a_gpu_other_than_the_current_one(device, form):
    if device.type != "cuda" or torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA GPUs")
    with torch.cuda.device(0):
        got = assert_step_matches_oracle(*example(form, "cuda:1", norm="train"))
        assert torch.cuda.current_device() == 0
    assert got["output"].device == torch.device("cuda:1")


@pytest.mark.parametrize("form", FORMS)
def test_kernels_wait_their_turn_on_a_side_stream(device, form):
    if device.type != "cuda":
        pytest.skip("needs a CUDA GPU")
    case = example(form, device, torch.float32, norm="train")
    layer, graph, late = case.layer, case.graph, torch.zeros_like(case.x)
    layer.norm.track_running_stats = False
    want = step(layer, case.x, *graph, loss=torch.norm)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would overtake the wait and read zeros.
        torch.cuda._sleep(200_000_000)
        got = step(layer, late.copy_(case.x.detach()).requires_grad_(), *graph, loss=torch.norm)
    torch.cuda.synchronize()
    assert_all_equal(got, want)
