"""A seeded citation-like graph, for the demo and for benchmarks where real data is absent."""

import numpy as np
import torch
from numpy.typing import NDArray

from svi_ext.data._graph_data import GraphData
from svi_ext.data._random import draw_features

# These give ogbn-arxiv's skew and homophily at its size: median degree 6, mean 13.7, and 65% of
# the edges inside a class.
_DEGREE_LOG_STD = 1.3
_SAME_CLASS_SHARE = 0.66
_HUBS = 8

# Distance between two class centres, in units of the noise. Features alone then leave the
# classes overlapping, and a model has to use the edges.
_CENTRE_DISTANCE = 2.0

ARXIV_SIZE = {
    "num_nodes": 169_343,
    "num_edges": 1_166_243,
    "hub_degree": 13_000,
    "num_features": 128,
    "num_classes": 40,
}


def generate_citation_graph(
    *,
    num_nodes: int = 5_000,
    num_edges: int = 30_000,
    hub_degree: int = 400,
    num_features: int = 64,
    num_classes: int = 8,
    seed: int = 0,
) -> GraphData:
    """A homophilous graph with heavy-tailed degrees, class-dependent features and no split.

    Each edge goes from a higher id to a lower one, as a paper cites an older one. Loops and
    repeats are dropped, so there are slightly fewer than ``num_edges``. Ids say nothing about
    class or degree, so a kernel gets no locality for free.
    """
    hub_degrees = hub_degree // np.arange(1, _HUBS + 1)
    if hub_degree > num_nodes or hub_degrees.sum() > num_edges:
        raise ValueError(
            f"hub_degree={hub_degree} is too large for {num_nodes} nodes and {num_edges} edges"
        )
    rng = np.random.default_rng(seed)
    class_weights = 1 / np.arange(2, num_classes + 2)
    y = rng.choice(num_classes, num_nodes, p=class_weights / class_weights.sum())

    first, second = _draw_pairs(y, num_edges - int(hub_degrees.sum()), rng)
    hubs = np.repeat(rng.integers(num_nodes, size=_HUBS), hub_degrees)
    citers = [rng.choice(num_nodes, degree, replace=False) for degree in hub_degrees]
    first, second = np.concatenate([first, hubs]), np.concatenate([second, *citers])

    keys = (np.maximum(first, second) * num_nodes + np.minimum(first, second))[first != second]
    keys.sort()
    keys = keys[np.diff(keys, prepend=-1) != 0]

    centres = rng.standard_normal((num_classes, num_features), dtype=np.float32)
    centres *= _CENTRE_DISTANCE / (2 * num_features) ** 0.5
    x = draw_features(num_nodes, num_features, seed=seed)
    x += torch.from_numpy(centres[y])
    edge_index = torch.from_numpy(np.stack(np.divmod(keys, num_nodes)))
    return GraphData(x=x, edge_index=edge_index, y=torch.from_numpy(y))


def _draw_pairs(
    y: NDArray[np.int64], count: int, rng: np.random.Generator
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Pairs of nodes, drawn in proportion to log-normal weights and mostly inside a class."""
    by_class = np.argsort(y, kind="stable")
    tickets_per_node = np.ceil(rng.lognormal(np.log(6), _DEGREE_LOG_STD, len(y))).astype(np.int64)
    # A weighted draw is then one look-up, and a class is one range of tickets.
    tickets = np.repeat(by_class, tickets_per_node)
    class_sizes = np.bincount(y[by_class], weights=tickets_per_node).astype(np.int64)
    class_starts = np.cumsum(class_sizes) - class_sizes

    first = tickets[np.sort(rng.integers(len(tickets), size=count))]
    own_class, stays = y[first], rng.random(count) < _SAME_CLASS_SHARE
    start = np.where(stays, class_starts[own_class], 0)
    size = np.where(stays, class_sizes[own_class], len(tickets))
    return first, tickets[start + rng.integers(size)]
