"""The best GCN backprop that stock PyTorch allows. It shares no code with our layers."""

import timeit
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

# Stock PyTorch gets huge pages on a CPU only through this setting, made before it starts.
ENVIRONMENT = {"THP_MEM_ALLOC_ENABLE": "1"}

_SPARSE_COST = 6  # features sparser than one in this many stay sparse, as ours do

_Product = Callable[[Tensor, Tensor], Tensor]


def _csr(matrix: Tensor, index_dtype: torch.dtype) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
        wide = matrix.to_sparse_csr()
        indices = (part.to(index_dtype) for part in (wide.crow_indices(), wide.col_indices()))
        return torch.sparse_csr_tensor(next(indices), next(indices), wide.values(), wide.shape)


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

    with torch.sparse.check_sparse_tensor_invariants():
        matrix = torch.sparse_coo_tensor(torch.stack([targets, sources]), values, shape)
    return _csr(matrix, index_dtype), _csr(matrix.t(), index_dtype)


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


def _operator(
    name: str, matrices: tuple[Tensor, Tensor], width: int, bags: bool
) -> Callable[[Tensor], Tensor]:
    """`matrices[0] @ x`, given its transpose, as an operator that `torch.compile` passes over."""
    product = _fastest_product(matrices[0], width, bags)

    @torch.library.custom_op(f"svi_ext_stock::{name}", mutates_args=())
    def multiply(x: Tensor, transposed: bool) -> Tensor:
        return product(matrices[transposed], x.contiguous()).contiguous()

    def backward(_: Any, grad: Tensor) -> tuple[Tensor, None]:
        return multiply(grad, True), None

    multiply.register_fake(lambda x, transposed: x.new_empty(len(matrices[transposed]), x.shape[1]))
    multiply.register_autograd(backward)
    return lambda x: multiply(x, False)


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
    width = layers[0].lin.out_features
    aggregate = _operator("aggregate", normalised_csr(edge_index, len(x), torch.int32), width, bags)
    if x.is_cpu and _SPARSE_COST * int(x.count_nonzero()) < x.numel():
        sparse = _csr(x, torch.int32), _csr(x.T, torch.int32)
        times_x, aggregated_x = _operator("times_x", sparse, width, bags), None
    else:
        aggregated_x = aggregate(x)

    def convolve(layer: StockLayer, h: Tensor | None) -> Tensor:
        """`h` is None for the fixed features."""
        weight, bias = layer.lin.weight, layer.bias
        if h is None and aggregated_x is not None:
            return nn.functional.linear(aggregated_x, weight, bias)
        if h is None:
            return aggregate(times_x(weight.T)) + bias
        if weight.shape[0] < weight.shape[1]:
            return aggregate(layer.lin(h)) + bias
        return nn.functional.linear(aggregate(h), weight, bias)

    def forward() -> Tensor:
        h = None
        for layer in layers[:-1]:
            h = convolve(layer, h)
            h = (h if layer.norm is None else layer.norm(h)).relu_()
            h = nn.functional.dropout(h, dropout) if dropout else h
        return convolve(layers[-1], h).softmax(-1)

    return forward
