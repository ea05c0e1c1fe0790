"""Memory bounds and 64-bit offsets."""

import pytest
import torch
from support import memory
from support.examples import edges
from support.fresh_python import run_in_fresh_python

from svi_ext import Graph, aggregate
from svi_ext.nn import SVILinear

pytestmark = memory.needs_linux


@pytest.mark.parametrize(
    ("nodes", "entries", "width", "model"),
    [
        (110_000, 860_000, 256, "svi_ext.aggregate"),
        (2_000, 1_000_000, 200, "svi_ext.nn.SVIGCNConv(200, 200, activation='relu').to(device)"),
    ],
    ids=["sparse", "dense"],
)
def test_learnable_weights_need_no_buffer_of_edges_by_features(
    backend, device, nodes, entries, width, model
):
    growth = run_in_fresh_python(f"""
        import torch, svi_ext
        from support.memory import peak_growth

        torch.manual_seed(0)
        device = torch.device("{device}")
        edge_index = torch.randint({nodes}, (2, {entries}), device=device)
        weights = torch.ones({entries}, device=device, requires_grad=True)
        x = torch.ones({nodes}, {width}, device=device, requires_grad=True)
        model = {model}

        def train():
            graph = svi_ext.Graph.from_edge_index(edge_index, {nodes}, weights)
            for _ in range(2):
                x.grad = weights.grad = None
                model(x, graph).sum().backward()
                weights.data -= 1e-6 * weights.grad

        with svi_ext.use_backend("{backend}"):
            print(peak_growth(train, device))
    """)
    assert 0 < growth < 0.8 * entries * width * 4  # one float32 buffer alone would exceed this


ROWS, WIDTH = 2**23 + 16, 256


@pytest.fixture
def huge(backend, device):
    """A bfloat16 matrix of over 2^31 elements, which is zero but for its last row."""
    # `reference` widens whole operands to float32.
    needed = (10 if backend == "reference" else 2.5) * ROWS * WIDTH * 2
    if memory.available(device) < needed:
        pytest.skip(f"{backend} needs {needed / 2**30:.0f} GiB of free memory")
    x = torch.zeros(ROWS, WIDTH, dtype=torch.bfloat16, device=device)
    x[-1] = torch.arange(WIDTH)
    return x


@pytest.mark.slow
def test_aggregation_past_2_to_the_31(huge):
    edge_index = edges((ROWS - 1, 0), (ROWS - 1, ROWS - 2), device=huge.device)
    y = aggregate(huge, Graph.from_edge_index(edge_index, ROWS, normalize=False))
    assert y[0].tolist() == y[-2].tolist() == list(range(WIDTH))
    assert not y[1:17].any()  # where the last rows land if an offset wraps
    assert not y[-1].any()


@pytest.mark.slow
def test_a_layer_past_2_to_the_31(huge):
    layer = SVILinear(WIDTH, 1, bias=False, activation="relu").to(huge)
    torch.nn.init.zeros_(layer.weight).data[0, -1] = 2
    y = layer(huge.requires_grad_())
    y.sum().backward()
    assert (y.count_nonzero(), y[-1]) == (1, 2 * (WIDTH - 1))
    assert layer.weight.grad[0].tolist() == list(range(WIDTH))
    assert torch.equal(huge.grad[-1], layer.weight[0])
    assert not huge.grad[:17].any()
