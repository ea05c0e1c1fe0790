"""Why SVI loses under Kipf's recipe. Usage: python dead_units.py planetoid/Cora"""

import sys
from statistics import fmean

import torch
from torch.nn.functional import cross_entropy, dropout

import svi_ext

data = svi_ext.data.load_graph(sys.argv[1])
graph = data.graph()
x = svi_ext.preaggregate(data.x / data.x.sum(dim=1, keepdim=True).clamp(min=1e-9), graph)


def loss_of(logits):
    return cross_entropy(logits[data.train_index], data.y[data.train_index])


def train(rule, seed, *, p=0.5, epochs=200, hidden_bias=True):
    torch.manual_seed(seed)
    model = svi_ext.models.GCN(data.x.shape[1], 16, data.num_classes, dropout=p)
    model.layers[0].bias.requires_grad_(hidden_bias)
    svi_ext.set_rule(model, rule)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    for _ in range(epochs):
        optimizer.zero_grad()
        loss_of(model(x, graph)).backward()
        optimizer.step()
    return model.eval()


def state_of(model):
    """The share of hidden outputs that are on, the mean hidden bias, and the test accuracy."""
    hidden = model.layers[0]
    correct = model(x, graph).argmax(dim=1) == data.y
    figures = (hidden(x, graph) > 0, hidden.bias.detach(), correct[data.test_index])
    return [figure.float().mean().item() for figure in figures]


def sums_of_g(model, p, draws):
    """G = dL/dY summed over the hidden outputs that are on, and over those that are off."""
    y = model.layers[0](x, graph).detach().requires_grad_()
    for _ in range(draws):
        (loss_of(model.layers[1](dropout(y, p), graph)) / draws).backward()
    return y.grad[y > 0].sum().item(), y.grad[y == 0].sum().item()


def show(name, rows):
    print(f"{name:28}", *(f"{fmean(column):+8.3f}" for column in zip(*rows, strict=True)))


print("After 200 epochs: share on, mean bias, test accuracy")
for name, rule, options in [
    ("backprop", "backprop", {}),
    ("SVI", "svi", {}),
    ("SVI, no dropout", "svi", {"p": 0.0}),
    ("SVI, hidden bias held at 0", "svi", {"hidden_bias": False}),
]:
    show(name, [state_of(train(rule, seed, **options)) for seed in range(3)])

print("After 60 epochs of SVI: the sum of G where on, and where off")
models = [train("svi", seed, epochs=60) for seed in range(3)]
show("with dropout", [sums_of_g(model, 0.5, draws=200) for model in models])
show("the same weights, without", [sums_of_g(model, 0.0, draws=1) for model in models])
