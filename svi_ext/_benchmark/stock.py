"""The best GCN backprop that stock PyTorch allows. It shares no code with our layers."""

import timeit
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

# Stock PyTorch gets huge pages on a CPU only through this setting, made before it starts.
ENVIRONMENT = {"THP_MEM_ALLOC_ENABLE": "1"}

_Product = Callable[[Tensor, Tensor], Tensor]


def normalised_csr(
    edge_index: Tensor, num_nodes: int, index_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The GCN's [target, source] matrix, and its transpose."""
    sources, targets = edge_index
    loops = torch.arange(num_nodes, device=edge_index.device)
    loops = loops[~torch.isin(loops, sources[sources == targets])]
    sources, targets = torch.cat([sources, loops]), torch.cat([targets, loops])
    scales = targets.bincount(minlength=num_nodes).float().rsqrt()
    values, shape = scales[sources] * scales[targets], (num_nodes, num_nodes)

    def csr(rows: Tensor, columns: Tensor) -> Tensor:
        wide = torch.sparse_coo_tensor(torch.stack([rows, columns]), values, shape).to_sparse_csr()
        indices = (part.to(index_dtype) for part in (wide.crow_indices(), wide.col_indices()))
        return torch.sparse_csr_tensor(next(indices), next(indices), wide.values(), shape)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
        return csr(targets, sources), csr(sources, targets)


def bag_product(matrix: Tensor, x: Tensor) -> Tensor:
    """`matrix @ x` as weighted bags of embeddings, which has kernels of its own."""
    return nn.functional.embedding_bag(
        matrix.col_indices(),
        x,
        matrix.crow_indices(),
        mode="sum",
        per_sample_weights=matrix.values(),
        include_last_offset=True,
    )


def _fastest_product(matrix: Tensor, width: int, bags: bool) -> _Product:
    forms: list[_Product] = [torch.sparse.mm, bag_product] if bags else [torch.sparse.mm]
    if matrix.is_cpu:  # `reduce` exists on the CPU alone
        forms.append(lambda a, x: torch.sparse.mm(a, x, "sum"))
    x = torch.ones(matrix.shape[1], width, device=matrix.device)

    def seconds(form: _Product) -> float:
        # Reading an element waits for a GPU. The first call warms up.
        return min(timeit.repeat(lambda: form(matrix, x)[0, 0].item(), number=1, repeat=3))

    return min(forms, key=seconds)


def _aggregation(
    edge_index: Tensor, num_nodes: int, width: int, bags: bool
) -> Callable[[Tensor], Tensor]:
    """`A x` with the transpose cached, as an operator so that `torch.compile` can pass over it."""
    matrices = normalised_csr(edge_index, num_nodes, torch.int32)
    product = _fastest_product(matrices[0], width, bags)

    @torch.library.custom_op("svi_ext_stock::aggregate", mutates_args=())
    def aggregate(x: Tensor, transposed: bool) -> Tensor:
        return product(matrices[transposed], x.contiguous()).contiguous()

    def backward(_: Any, grad: Tensor) -> tuple[Tensor, None]:
        return aggregate(grad, True), None

    aggregate.register_fake(lambda x, transposed: x.new_empty(x.shape))
    aggregate.register_autograd(backward)
    return lambda x: aggregate(x, False)


class StockLayer(nn.Module):
    """Has the attributes of `SVIGCNConv`."""

    def __init__(self, weight: Tensor, *, norm: bool) -> None:
        super().__init__()
        self.lin = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
        self.bias = nn.Parameter(torch.zeros(len(weight)))
        self.norm = nn.BatchNorm1d(len(weight)) if norm else None


def stock_forward(
    layers: Sequence[StockLayer], x: Tensor, edge_index: Tensor, dropout: float, bags: bool
) -> Callable[[], Tensor]:
    aggregate = _aggregation(edge_index, len(x), layers[0].lin.out_features, bags)
    aggregated_x = aggregate(x)

    def forward() -> Tensor:
        h = aggregated_x
        for index, layer in enumerate(layers):
            if index > 0 and layer.lin.out_features < layer.lin.in_features:
                h = aggregate(layer.lin(h)) + layer.bias
            else:
                h = nn.functional.linear(aggregate(h) if index else h, layer.lin.weight, layer.bias)
            if index < len(layers) - 1:
                h = (h if layer.norm is None else layer.norm(h)).relu_()
                h = nn.functional.dropout(h, dropout) if dropout else h
        return h.softmax(-1)

    return forward
