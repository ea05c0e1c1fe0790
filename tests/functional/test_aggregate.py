import pytest
import torch
from support import oracle
from support.compare import TOLERANCES, assert_close
from support.examples import NODES, edges, features, random_edges, random_weights
from support.steps import linear_loss

from svi_ext import Graph, aggregate

pytestmark = pytest.mark.usefixtures("poisoned_outputs")


def gradients(y, *leaves):
    return torch.autograd.grad(linear_loss(y), leaves)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    "shape",
    [(NODES, 1), (NODES, 259), (3, NODES, 17), (2, 3, NODES, 5), (NODES, 0), (0, NODES, 5)],
    ids=str,
)
def test_values_and_gradients(device, shape, dtype):
    edge_index, x = random_edges(device=device), features(*shape, device=device, dtype=dtype)
    weights = random_weights(edge_index, dtype).requires_grad_()
    got = aggregate(x, Graph.from_edge_index(edge_index, NODES, weights))
    exact = oracle.leaf_like(x), oracle.leaf_like(weights)
    want = oracle.adjacency(edge_index, NODES, exact[1]) @ exact[0]
    assert got.dtype == dtype
    assert_close(got, want)
    for pair in zip(gradients(got, x, weights), gradients(want, *exact), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("add_self_loops", [False, True])
def test_gradcheck(device, normalize, add_self_loops):
    edge_index = edges((0, 1), (2, 1), (0, 1), (1, 0), (2, 2), (1, 3), device=device)
    graph = Graph.from_edge_index(edge_index, 5, normalize=normalize, add_self_loops=add_self_loops)
    inputs = features(5, 3, device=device), random_weights(edge_index).requires_grad_()
    assert torch.autograd.gradcheck(lambda x, w: aggregate(x, graph.with_weights(w)), inputs)


@pytest.mark.filterwarnings("ignore:Sparse .* (support is in beta|checks are implicit)")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_the_values_of_a_sparse_tensor_receive_gradients(device, layout):
    edge_index, x = random_edges(device=device), features(NODES, 5, device=device)
    weights = random_weights(edge_index).requires_grad_()
    matrix = torch.sparse_coo_tensor(edge_index.flip(0), weights, (NODES, NODES)).coalesce()
    got = aggregate(x, Graph.from_sparse(matrix.to_sparse(layout=layout)))
    want = oracle.adjacency(edge_index, NODES, weights) @ x.cpu()
    assert_close(*gradients(got, weights), *gradients(want, weights))


def test_learnable_weights_on_a_large_graph_over_two_steps(device):
    size = 110_000
    edge_index, x = torch.randint(size, (2, 860_000)), torch.randn(size, 3, dtype=torch.float64)
    sources, targets = edge_index
    loops = ~torch.isin(torch.arange(size), sources[sources == targets])

    def by_edges(weights):  # a dense matrix would not fit
        scales = loops.double().index_add(0, targets, weights).rsqrt()[:, None]
        messages = (scales * x)[sources] * weights[:, None]
        return scales * (loops[:, None] * scales * x).index_add(0, targets, messages)

    exact = random_weights(edge_index).requires_grad_()
    weights = exact.detach().to(device, copy=True).requires_grad_()
    graph = Graph.from_edge_index(edge_index.to(device), size, weights)
    optimizer = torch.optim.SGD([weights, exact], lr=0.01)
    for _ in range(2):
        optimizer.zero_grad()
        linear_loss(aggregate(x.to(device), graph)).backward()
        linear_loss(by_edges(exact)).backward()
        assert_close(weights.grad, exact.grad)
        optimizer.step()


def test_integer_features_are_refused():
    with pytest.raises(TypeError, match=r"got torch\.int64"):
        aggregate(torch.ones(2, 1).long(), Graph.from_edge_index(edges((0, 1)), 2))
