"""Why SVI loses under Kipf's recipe. Usage: python dead_units.py planetoid/Cora"""

import sys
from statistics import fmean

import torch
from torch.nn.functional import cross_entropy, dropout

import svi_ext

SEEDS = range(3)

data = svi_ext.data.load_graph(sys.argv[1])
graph = data.graph()
raw = svi_ext.preaggregate(data.x, graph)
rows = svi_ext.preaggregate(data.x / data.x.sum(dim=1, keepdim=True).clamp(min=1e-9), graph)


def loss_of(logits):
    return cross_entropy(logits[data.train_index], data.y[data.train_index])


def sums_of_g(model, x, p, draws=1):
    """For each hidden unit, G = dL/dY summed over the nodes where it is on, and where it is off."""
    y = model.layers[0](x, graph).detach().requires_grad_()  # the model is in evaluation mode
    losses = (loss_of(model.layers[1](dropout(y, p), graph)) for _ in range(draws))
    g = sum(torch.autograd.grad(loss, y)[0] for loss in losses) / draws
    return (g * (y > 0)).sum(dim=0), (g * (y == 0)).sum(dim=0)


def train(seed, *, rule="svi", x=rows, p=0.5, decay=5e-4, epochs=200, bias_direction=None):
    torch.manual_seed(seed)
    model = svi_ext.models.GCN(data.x.shape[1], 16, data.num_classes, dropout=p)
    svi_ext.set_rule(model, rule)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=decay)
    for _ in range(epochs):
        optimizer.zero_grad()
        loss_of(model.train()(x, graph)).backward()
        if bias_direction:
            model.layers[0].bias.grad = bias_direction(model.eval())
        optimizer.step()
    return model.eval()


def state_of(model, x):
    hidden = model.layers[0]
    correct = model(x, graph).argmax(dim=1) == data.y
    figures = (hidden(x, graph) > 0, hidden.bias.detach(), correct[data.test_index])
    return [figure.float().mean().item() for figure in figures]


def show(name, by_seed):
    means = (fmean(column) for column in zip(*by_seed, strict=True))
    print(f"{name:44}", *(f"{mean:+8.3f}" for mean in means), flush=True)


print("After 200 epochs: share of hidden outputs that are on, mean hidden bias, test accuracy")
for name, options in {
    "backprop": {"rule": "backprop"},
    "SVI": {},
    "SVI, hidden bias held at 0": {"bias_direction": lambda model: None},
    "SVI, bias direction taken without dropout": {
        "bias_direction": lambda model: sum(sums_of_g(model, rows, 0.0))
    },
    "SVI, no dropout": {"p": 0.0},
    "SVI, no weight decay": {"decay": 0.0},
    "SVI, rows not normalised": {"x": raw},
}.items():
    show(name, [state_of(train(seed, **options), options.get("x", rows)) for seed in SEEDS])

print("After 60 epochs of SVI: the sum of G where on, where off, and in all")
models = [train(seed, epochs=60) for seed in SEEDS]
for name, p, draws in [("with dropout", 0.5, 200), ("the same weights, without", 0.0, 1)]:
    sums = [[part.sum().item() for part in sums_of_g(model, rows, p, draws)] for model in models]
    show(name, [(on, off, on + off) for on, off in sums])
