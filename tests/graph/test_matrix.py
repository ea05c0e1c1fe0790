"""The matrix that a graph stands for, in every accepted format."""

import numpy as np
import pytest
import scipy.sparse
import torch
from support import oracle
from support.compare import assert_all_equal, assert_close
from support.examples import NODES, edges, example, random_edges, random_weights
from support.steps import step

from svi_ext import Graph, aggregate
from svi_ext.nn import SVIGCNConv

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* (support is in beta|checks are implicit)")


def coo(edge_index, weights, size):
    return torch.sparse_coo_tensor(edge_index.flip(0), weights, (size, size))


def scipy_coo(edge_index, weights, size, kind=scipy.sparse.coo_array):
    return kind((weights.numpy(), edge_index.flip(0).numpy()), shape=(size, size))


SPARSE_FORMATS = {
    "coo": coo,
    "coalesced": lambda *graph: coo(*graph).coalesce(),
    "csr": lambda *graph: coo(*graph).to_sparse_csr(),
    "csc": lambda *graph: coo(*graph).to_sparse_csc(),
    "bsr": lambda *graph: coo(*graph).to_sparse_bsr((1, 1)),
    "scipy_coo": scipy_coo,
    "scipy_csr": lambda *graph: scipy_coo(*graph).tocsr(),
    "scipy_csc": lambda *graph: scipy_coo(*graph).tocsc(),
    "scipy_lil": lambda *graph: scipy_coo(*graph).tolil(),
    "scipy_dok": lambda *graph: scipy_coo(*graph).todok(),
    "scipy_dia": lambda *graph: scipy_coo(*graph).todia(),
    "scipy_matrix": lambda *graph: scipy_coo(*graph, scipy.sparse.coo_matrix).tocsr(),
}
FORMATS = ["edge_index", *SPARSE_FORMATS]


def build(name, edge_index, weights, size, **options):
    if name == "edge_index":
        return Graph.from_edge_index(edge_index, size, weights, **options)
    return Graph.from_sparse(SPARSE_FORMATS[name](edge_index, weights, size), **options)


def matrix_of(graph, device):
    identity = torch.eye(graph.num_nodes, dtype=torch.float64, device=device)
    return aggregate(identity, graph.to(device)).cpu()


def rounded(matrix):
    return matrix.round(decimals=4).tolist()


@pytest.mark.parametrize("name", FORMATS)
def test_an_existing_loop_is_kept_and_not_doubled(device, name):
    graph = build(name, edges((0, 0), (0, 1), (1, 0)), torch.ones(3), 2)
    assert rounded(matrix_of(graph, device)) == [[0.5, 0.5], [0.5, 0.5]]


@pytest.mark.parametrize("name", FORMATS)
def test_duplicate_edges_add(device, name):
    graph = build(name, edges((0, 1), (0, 1)), torch.ones(2), 2)
    assert rounded(matrix_of(graph, device)) == [[1, 0], [1.1547, 0.3333]]
    graph = build(name, edges((0, 1), (1, 1), (1, 1)), torch.ones(3), 2)
    assert rounded(matrix_of(graph, device)) == [[1, 0], [0.5774, 0.6667]]


def test_a_directed_graph_and_its_transpose(device):
    graph = Graph.from_edge_index(edges((0, 1), (0, 2), (1, 2), device=device), 3)
    x = torch.eye(3, dtype=torch.float64, device=device, requires_grad=True)
    matrix = aggregate(x, graph)
    assert rounded(matrix[2]) == [0.5774, 0.4082, 0.3333]
    matrix.backward(x.detach())
    assert torch.equal(x.grad, matrix.T)


def test_symmetric_edges_with_asymmetric_weights_are_transposed(device):
    weights = torch.tensor([2.0, 3.0])
    graph = Graph.from_edge_index(edges((0, 1), (1, 0)), 2, weights, normalize=False)
    x = torch.eye(2, device=device, requires_grad=True)
    aggregate(x, graph.to(device)).backward(x.detach())
    assert x.grad.tolist() == [[0, 2], [3, 0]]


@pytest.mark.parametrize(("improved", "loop"), [(False, 1), (True, 2)])
def test_loops_without_normalisation(device, improved, loop):
    options = {"normalize": False, "add_self_loops": True, "improved": improved}
    graph = Graph.from_edge_index(edges((0, 1)), 2, **options)
    assert matrix_of(graph, device).tolist() == [[loop, 0], [1, loop]]


@pytest.mark.parametrize("improved", [False, True])
@pytest.mark.parametrize("add_self_loops", [None, False, True])
@pytest.mark.parametrize("normalize", [False, True])
def test_every_option_in_every_format(device, normalize, add_self_loops, improved):
    options = {"normalize": normalize, "add_self_loops": add_self_loops, "improved": improved}
    edge_index = random_edges()
    weights = random_weights(edge_index)
    want = oracle.adjacency(edge_index, NODES, weights, **options)
    for name in FORMATS:
        graph = build(name, edge_index, weights, NODES, **options)
        assert_close(matrix_of(graph, device), want, name=name)
    unweighted = Graph.from_edge_index(edge_index, NODES, **options)
    assert_close(matrix_of(unweighted, device), oracle.adjacency(edge_index, NODES, **options))


@pytest.mark.parametrize("name", SPARSE_FORMATS)
def test_a_layer_takes_a_sparse_matrix(device, name):
    edge_index = random_edges()
    weights = random_weights(edge_index)
    matrix = SPARSE_FORMATS[name](edge_index, weights, NODES)
    layer = SVIGCNConv(NODES, NODES, activation=None).to(device, torch.float64)
    torch.nn.init.eye_(layer.lin.weight)
    got = layer(layer.lin.weight, matrix if name.startswith("scipy") else matrix.to(device))
    assert_close(got, oracle.adjacency(edge_index, NODES, weights))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16, torch.float32])
def test_weights_of_any_real_dtype(device, dtype):
    edge_index = random_edges()
    graph = Graph.from_edge_index(edge_index, np.int64(NODES), torch.ones(131, dtype=dtype))
    assert_close(matrix_of(graph, device), oracle.adjacency(edge_index, NODES))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.uint8])
def test_index_types_give_bitwise_equal_results(device, dtype):
    layer, x, edge_index = example("aggregate_first", device, torch.float32)
    assert_all_equal(step(layer, x, edge_index.to(dtype)), step(layer, x, edge_index))


def test_int32_indices_do_not_overflow_in_a_large_graph(device):
    size = 70_001  # its square passes 2^32
    edge_index, x = random_edges(size, 999, device), torch.randn(size, 3).to(device)
    got, want = (Graph.from_edge_index(e, size) for e in (edge_index.int(), edge_index))
    assert torch.equal(aggregate(x, got), aggregate(x, want))


def test_a_graph_copies_its_inputs(device):
    edge_index = random_edges(device=device)
    weights = random_weights(edge_index)
    graph = Graph.from_edge_index(edge_index, NODES, weights)
    want = oracle.adjacency(edge_index, NODES, weights)
    edge_index.zero_()
    weights.zero_()
    assert_close(matrix_of(graph, device), want)
    assert_close(matrix_of(graph.subgraph(torch.arange(NODES)), device), want)


def test_with_weights_keeps_the_options_and_leaves_the_original(device):
    edge_index = random_edges(device=device)
    weights = random_weights(edge_index)
    plain = Graph.from_edge_index(edge_index, NODES, improved=True)
    weighted = plain.with_weights(weights)
    want = oracle.adjacency(edge_index, NODES, weights, improved=True)
    assert_close(matrix_of(weighted, device), want)
    for graph in (plain, weighted.with_weights(None)):
        assert_close(matrix_of(graph, device), oracle.adjacency(edge_index, NODES, improved=True))


def test_a_graph_describes_itself(device):
    graph = Graph.from_edge_index(edges((0, 1)), 5).to(device)
    assert (graph.num_nodes, graph.num_edges, graph.device) == (5, 1, device)
    assert repr(graph).startswith("Graph(num_nodes=5, num_edges=1, normalize=True,")
