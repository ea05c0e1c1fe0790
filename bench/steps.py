"""The training step, ours and the peers'.

A GCN with batch norm and ReLU, a softmax output and squared error over all nodes: forward,
backward and a Nesterov SGD update. Each builder returns the step, which reports the output and
the directions so that they can be compared.
"""

import warnings

import torch
from torch import nn
from torch.nn import functional
from torch_geometric.nn import GCNConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm

import svi_ext
from svi_ext.nn import SVIGCNConv

warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")


def _squared_error(output, targets):
    return functional.mse_loss(output, targets, reduction="sum") / len(targets)


def _training_step(convs, norms, weights, labels, forward, backward=None):
    """`convs` have `.lin.weight` and `.bias`. `backward(loss)` replaces autograd's."""
    modules = nn.ModuleList([*convs, *norms]).to(labels.device)
    with torch.no_grad():
        for conv, weight in zip(convs, weights, strict=True):
            conv.lin.weight.copy_(weight)
    optimizer = torch.optim.SGD(modules.parameters(), lr=1e-3, momentum=0.95, nesterov=True)
    targets = functional.one_hot(labels, len(weights[-1])).float()
    # A bias under batch norm has a direction of zero, in which only rounding would be compared.
    compared = {f"weight{i}": conv.lin.weight for i, conv in enumerate(convs)}
    compared |= {f"gamma{i}": norm.weight for i, norm in enumerate(norms)}
    compared |= {f"beta{i}": norm.bias for i, norm in enumerate(norms)}
    compared["bias"] = convs[-1].bias

    def step():
        optimizer.zero_grad()
        output = forward()
        (backward or torch.Tensor.backward)(_squared_error(output, targets))
        optimizer.step()
        return {"output": output.detach(), **{name: p.grad for name, p in compared.items()}}

    return step


def ours(x, labels, edge_index, weights, rule="svi", dropout=0.0):
    """The `GCN` model as `svi-ext train` runs it."""
    graph = svi_ext.Graph.from_edge_index(edge_index, len(x))
    model = svi_ext.models.GCN(
        x.shape[1],
        len(weights[0]),
        len(weights[-1]),
        num_layers=len(weights),
        norm="batch",
        dropout=dropout,
        output_activation="softmax",
    )
    svi_ext.set_rule(model, rule)
    fixed = svi_ext.preaggregate(x, graph)
    norms = [layer.norm for layer in model.layers[:-1]]
    return _training_step(model.layers, norms, weights, labels, lambda: model(fixed, graph))


def ours_by_hand(x, labels, edge_index, weights, preaggregate=True):
    graph = svi_ext.Graph.from_edge_index(edge_index, len(x))
    convs = [SVIGCNConv(*w.T.shape, activation="relu", norm="batch") for w in weights[:-1]]
    convs.append(SVIGCNConv(*weights[-1].T.shape, activation="softmax"))
    first = svi_ext.preaggregate(x, graph) if preaggregate else x

    def forward():
        h = first
        for conv in convs:
            h = conv(h, graph)
        return h

    return _training_step(convs, [conv.norm for conv in convs[:-1]], weights, labels, forward)


def normalised_csr(edge_index, num_nodes, index_dtype=torch.int64, transpose=False):
    """[target, source], normalised by PyG."""
    edge_index, values = gcn_norm(edge_index, None, num_nodes)
    indices = edge_index if transpose else edge_index.flip(0)
    csr = torch.sparse_coo_tensor(indices, values, (num_nodes, num_nodes)).to_sparse_csr()
    parts = csr.crow_indices().to(index_dtype), csr.col_indices().to(index_dtype), csr.values()
    return torch.sparse_csr_tensor(*parts, csr.shape)


def _pyg_layers(weights, **options):
    convs = [GCNConv(*weight.T.shape, **options) for weight in weights]
    return convs, [nn.BatchNorm1d(len(weight)) for weight in weights[:-1]]


def pyg(x, labels, edge_index, weights, form):
    """Backprop as PyG's users run it. `form` is "edge_index", "csr" or "compiled"."""
    if form == "csr":
        adjacency, options = normalised_csr(edge_index, len(x)), {"normalize": False}
    else:
        adjacency, options = edge_index, {"cached": True}
    convs, norms = _pyg_layers(weights, **options)

    def forward():
        h = x
        for conv, norm in zip(convs, norms, strict=False):
            h = norm(conv(h, adjacency)).relu()
        return convs[-1](h, adjacency).softmax(-1)

    if form == "compiled":
        for conv in convs:  # fills the cache, whose data-dependent shapes would split the graph
            conv._cached_edge_index = gcn_norm(edge_index, None, len(x))
        forward = torch.compile(forward)
    return _training_step(convs, norms, weights, labels, forward)


def algorithm1(x, labels, edge_index, weights):
    """SVI by the paper's surrogate losses through autograd, on PyG's CSR form."""
    adjacency = normalised_csr(edge_index, len(x))
    convs, norms = _pyg_layers(weights, normalize=False)
    stored = []

    def forward():
        h = x
        for conv, norm in zip(convs, [*norms, None], strict=True):
            z = conv(h, adjacency) if norm is None else norm(conv(h, adjacency))
            h = z.softmax(-1) if norm is None else z.relu()
            stored.append((z, h, [*conv.parameters(), *(norm.parameters() if norm else ())]))
        return h

    def backward(loss):
        cotangents = torch.autograd.grad(loss, [h for _, h, _ in stored], retain_graph=True)
        for (z, _, parameters), cotangent in zip(stored, cotangents, strict=True):
            (z * cotangent).sum().backward(inputs=parameters, retain_graph=True)
        stored.clear()

    return _training_step(convs, norms, weights, labels, forward, backward)
