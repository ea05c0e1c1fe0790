"""The activations that layers accept. Each back end holds its own formulas for them."""

from typing import NamedTuple


class Activation(NamedTuple):
    code: int  # how kernels name it
    elementwise: bool = True
    # phi'(phi(z)) == phi'(z), so the backward can read the output and z is never stored.
    slope_from_output: bool = False


ACTIVATIONS: dict[str | None, Activation] = {
    None: Activation(0, slope_from_output=True),
    "relu": Activation(1, slope_from_output=True),
    "leaky_relu": Activation(2, slope_from_output=True),
    "sigmoid": Activation(3),
    "tanh": Activation(4),
    "softplus": Activation(5),
    "elu": Activation(6),
    "gelu": Activation(7),
    "silu": Activation(8),
    "probit": Activation(9),
    "softmax": Activation(10, elementwise=False),
}
