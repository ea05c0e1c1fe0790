"""Turns the `edge_index` that a layer is called with into a `Graph`, sorting it only once."""

from typing import Any

import torch
from torch import Tensor

from svi_ext._checks import check_dense, check_device
from svi_ext._graph import inputs
from svi_ext._graph.graph import Graph
from svi_ext._graph.structure import Options


class GraphCache:
    """Keeps the last graph with a private copy of its edges.

    It compares contents, since a tensor's identity and `_version` miss writes through NumPy.
    """

    def __init__(self) -> None:
        self._last: tuple[Tensor, Graph] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphCache, ()  # copies and checkpoints start empty

    def graph(
        self, edges: Any, weights: Tensor | None, x: Tensor, options: Options, flip: bool
    ) -> Graph:
        """The graph of an `edge_index`, which `flip` reverses, or of a sparse matrix, for `x`."""
        num_nodes = x.shape[-2]
        if isinstance(edges, Tensor):
            check_device("x", x.device, "the graph", edges.device)
        if inputs.is_sparse_matrix(edges):
            if weights is not None:
                raise ValueError("a sparse matrix holds its own weights; drop edge_weight")
            if flip:
                raise ValueError(
                    "flow='target_to_source' reverses an edge_index, not a sparse matrix; "
                    "transpose the matrix and leave flow at its default"
                )
            edges, weights, num_nodes = inputs.edges_of(edges)
            edges, weights = edges.to(x.device), weights.to(x.device)  # SciPy's are on the CPU
        elif not isinstance(edges, Tensor):
            raise TypeError(
                "the graph must be a svi_ext.Graph, an edge_index tensor or a sparse matrix; "
                f"got {type(edges).__name__}"
            )
        elif flip and edges.dim() == 2:
            edges = edges.flip(0)
        edges = edges.as_subclass(Tensor)
        if weights is not None:
            check_dense("edge_weight", weights)
        learnable = weights is not None and weights.requires_grad
        fixed = None if learnable else weights

        kept, graph = self._last or (None, None)  # read once: another thread may replace it
        if (
            kept is None
            or graph is None
            or (graph.num_nodes, graph._options) != (num_nodes, options)
            or not _same(kept, edges)
        ):
            kept, graph = edges.clone(), Graph._build(edges, num_nodes, fixed, options)
        elif not _same(graph._weights, fixed):
            graph = graph.with_weights(fixed)
        self._last = kept, graph
        return graph.with_weights(weights) if learnable else graph


def _same(kept: Tensor | None, given: Tensor | None) -> bool:
    if kept is None or given is None:
        return kept is given
    return (kept.dtype, kept.device) == (given.dtype, given.device) and torch.equal(kept, given)
