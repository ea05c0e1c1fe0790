"""Algorithm 1 of Xu, Cheng and Xie (arXiv:2202.08876), through plain autograd.

It is the oracle for the fused layers, so it stays literal and shares no code with them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Layer(NamedTuple):
    """`Z = g(X)` and `Y = phi(Z)`, where `g` reads `parameters`.

    What follows an activation, such as dropout, goes into the next `g` or a layer of its own.
    """

    g: Callable[[Tensor], Tensor]
    phi: Callable[[Tensor], Tensor]
    parameters: Sequence[Tensor] = ()


def svi_directions(
    layers: Sequence[Layer], x: Tensor, loss: Callable[[Tensor], Tensor]
) -> dict[Tensor, Tensor]:
    """The SVI direction of each parameter that requires a gradient. No `.grad` is written.

    Each `g` runs once. A parameter of several layers receives the sum over its uses.
    """
    with torch.enable_grad():
        # Line 3. Detaching holds each layer's input fixed when its surrogate is differentiated.
        stored = []
        for layer in layers:
            x = x.detach().requires_grad_()
            z = layer.g(x)
            y = layer.phi(z.clone())  # phi may work in place
            stored.append((x, z, y))
            x = y

        # Line 4: the true dL/dY of every layer, by the chain rule.
        gradients = list(torch.autograd.grad(loss(x), x))
        for x, _, y in reversed(stored[1:]):
            gradients.insert(0, torch.autograd.grad(y, x, gradients[0], retain_graph=True)[0])

        # Lines 5 to 8.
        directions: dict[Tensor, Tensor] = {}
        for layer, (_, z, _), gradient in zip(layers, stored, gradients, strict=True):
            surrogate = (z * gradient).sum()
            for theta in layer.parameters:
                if theta.requires_grad:
                    (direction,) = torch.autograd.grad(
                        surrogate, theta, retain_graph=True, materialize_grads=True
                    )
                    directions[theta] = directions.get(theta, 0) + direction
    return directions
