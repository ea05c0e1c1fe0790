"""Ordinary models, each with its SVI layers named by hand, and Algorithm 1 over those layers."""

import copy
import math
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

import svi_ext
from support.compare import assert_all_close
from support.steps import linear_loss, results


class _Call(NamedTuple):
    z: torch.Tensor
    y: torch.Tensor


def algorithm1(model, layers, *inputs, loss=linear_loss):
    """Steps a copy of an unconverted `model`, and returns what `seeded_step` should.

    `layers(model, layer, *inputs)` is the forward, in which `layer(g, phi, *x)` is `phi(g(*x))`.
    Parameters that no `g` reads, the output and the buffers come from the model's own forward.
    """
    plain, twin, calls = copy.deepcopy(model), copy.deepcopy(model), []
    want = seeded_step(plain, *inputs, loss=loss)

    def layer(g, phi, *x):
        with torch.random.fork_rng():
            z = g(*(t.detach().clone() for t in x))
        y = phi(g(*x))
        calls.append(_Call(z, y if y.requires_grad else y.requires_grad_()))
        return y.clone()

    torch.manual_seed(1)
    total = loss(layers(twin, layer, *inputs))
    gradients = torch.autograd.grad(total, [call.y for call in calls])
    twin.zero_grad()
    sum((call.z * G).sum() for call, G in zip(calls, gradients, strict=True)).backward()
    return want | {f"{k}.grad": p.grad for k, p in twin.named_parameters() if p.grad is not None}


def seeded_step(model, *inputs, loss=linear_loss, forward=None):
    model.zero_grad()
    x = inputs[0].detach().clone().requires_grad_(inputs[0].requires_grad)
    torch.manual_seed(1)
    y = (model if forward is None else forward)(x, *inputs[1:])
    loss(y).backward()
    return results(model, y, x=x)


def assert_converts(model, layers, *inputs, **options):
    """Converts `model`, holds it to Algorithm 1 over `layers`, and returns its description."""
    want = algorithm1(model, layers, *inputs)
    assert_all_close(seeded_step(svi_ext.convert(model, **options), *inputs), want)
    return svi_ext.describe(model)


class Net(nn.Module):
    """Three linear layers `a`, `b` and `head`, with `function(self, x, ...)` for a forward."""

    def __init__(self, function, **more):
        super().__init__()
        self.a, self.b, self.head = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 3)
        self.function = function
        for name, value in more.items():
            setattr(self, name, value)
        self.double()

    def forward(self, x, *args, **kwargs):
        return self.function(self, x, *args, **kwargs)


def chain(m, layer, x):
    """The layers of a `Net` that applies ReLU after `a` and `b`."""
    return m.head(layer(m.b, F.relu, layer(m.a, F.relu, x)))


class LeNet(nn.Module):
    shape = 3, 1, 14, 14

    def __init__(self, pool_first):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 3, 3), nn.Conv2d(3, 4, 3)
        self.fc1, self.fc2, self.pool_first = nn.Linear(16, 7), nn.Linear(7, 3), pool_first

    def forward(self, x):
        for conv in (self.conv1, self.conv2):
            x = conv(x)
            x = F.relu(F.max_pool2d(x, 2)) if self.pool_first else F.max_pool2d(F.relu(x), 2)
        return F.log_softmax(self.fc2(self.fc1(x.view(x.size(0), -1)).relu()), dim=1)

    def layers(self, layer, x):
        for conv in (self.conv1, self.conv2):
            if self.pool_first:
                x = layer(nn.Sequential(conv, nn.MaxPool2d(2)), F.relu, x)
            else:
                x = F.max_pool2d(layer(conv, F.relu, x), 2)
        return self.fc2(layer(self.fc1, F.relu, x.flatten(1))).log_softmax(1)


class VGG(nn.Module):
    shape = 4, 3, 6, 5

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
            nn.MaxPool2d(2),
            *(nn.Conv2d(4, 5, 3, padding=1), nn.BatchNorm2d(5), nn.ReLU(inplace=True)),
        )
        self.classifier = nn.Sequential(
            nn.Linear(30, 9), nn.ReLU(True), nn.Dropout(0.3), nn.Linear(9, 3)
        )

    def forward(self, x):
        return self.classifier(torch.flatten(self.features(x), 1))

    def layers(self, layer, x):
        x = self.features[3](layer(self.features[:2], F.relu, x))
        x = layer(self.features[4:6], F.relu, x)
        return self.classifier[2:](layer(self.classifier[0], F.relu, x.flatten(1)))


class Block(nn.Module):
    def __init__(self, into, out, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(into, out, 3, stride, 1, bias=False), nn.BatchNorm2d(out)
        self.conv2, self.bn2 = nn.Conv2d(out, out, 3, 1, 1, bias=False), nn.BatchNorm2d(out)
        self.relu, self.downsample = nn.ReLU(inplace=True), None
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(into, out, 1, stride), nn.BatchNorm2d(out))

    def forward(self, x):
        identity = x if self.downsample is None else self.downsample(x)
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += identity
        return self.relu(out)

    def layers(self, layer, x):
        shortcut = self.downsample or nn.Identity()
        h = layer(lambda x: self.bn1(self.conv1(x)), F.relu, x)
        return layer(lambda h, x: self.bn2(self.conv2(h)) + shortcut(x), F.relu, h, x)


class ResNet(nn.Module):
    shape = 3, 2, 6, 5

    def __init__(self):
        super().__init__()
        self.stem, self.fc = nn.Conv2d(2, 3, 3, padding=1), nn.Linear(5, 3)
        self.blocks = nn.Sequential(Block(3, 3, 1), Block(3, 5, 2))

    def forward(self, x):
        return self.fc(self.blocks(F.relu(self.stem(x))).mean((2, 3)))

    def layers(self, layer, x):
        x = layer(self.stem, F.relu, x)
        for block in self.blocks:
            x = block.layers(layer, x)
        return self.fc(x.mean((2, 3)))


class MLP(nn.Module):
    shape = 6, 5

    def __init__(self):
        super().__init__()
        self.a, self.b, self.head = nn.Linear(5, 9), nn.Linear(9, 7), nn.Linear(7, 3)

    def forward(self, x):
        x = F.dropout(F.relu(self.a(x)), 0.3, training=self.training)
        return self.head(F.relu(F.dropout(self.b(x), 0.3, training=self.training)))

    def layers(self, layer, x):
        x = F.dropout(layer(self.a, F.relu, x), 0.3, self.training)
        return self.head(layer(lambda x: F.dropout(self.b(x), 0.3, self.training), F.relu, x))


class Transformer(nn.Module):
    """A pre-norm block."""

    shape = 2, 5, 6

    def __init__(self):
        super().__init__()
        self.norm1, self.norm2, self.qkv = nn.LayerNorm(6), nn.LayerNorm(6), nn.Linear(6, 18)
        self.mlp = nn.Sequential(nn.Linear(6, 11), nn.GELU(), nn.Linear(11, 6))

    def attend(self, x):
        q, k, v = self.qkv(self.norm1(x)).chunk(3, -1)
        return x + (q @ k.mT / math.sqrt(k.size(-1))).softmax(-1) @ v

    def forward(self, x):
        x = self.attend(x)
        return x + self.mlp(self.norm2(x))

    def layers(self, layer, x):
        x = self.attend(x)
        return x + self.mlp[2](layer(lambda x: self.mlp[0](self.norm2(x)), F.gelu, x))


class Shared(nn.Module):
    """One weight in two layers, and in the head."""

    shape = 4, 5

    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(5, 5)

    def forward(self, x):
        return torch.relu(self.cell(torch.tanh(self.cell(x)))) @ self.cell.weight

    def layers(self, layer, x):
        x = layer(self.cell, F.relu, layer(self.cell, torch.tanh, x))
        return layer(lambda x: x @ self.cell.weight, nn.Identity(), x)
