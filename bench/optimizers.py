"""Optimizer steps alone, on gradients that are drawn beforehand."""

from functools import partial
from itertools import cycle

import torch

from svi_ext.optim import AdaFVF

OPTIMIZERS = {
    "adafvf": AdaFVF,
    "adafvf exact": partial(AdaFVF, mode="exact"),
    "adam fused": partial(torch.optim.Adam, fused=True),
    "adam": torch.optim.Adam,
}
_BURN_IN = 30  # steps, after which AdaFVF's fit takes its usual number of iterations


def step(shapes, device, name):
    generator = torch.Generator().manual_seed(0)
    parameters = [torch.zeros(shape, device=device) for shape in shapes]
    # Each step sees other noise. A constant gradient would leave AdaFVF's fit nothing to do.
    noise = [torch.randn(p.numel() + 16 * 64, generator=generator).to(device) for p in parameters]
    draws = cycle(
        [
            [
                n[start : start + p.numel()].view_as(p)
                for n, p in zip(noise, parameters, strict=True)
            ]
            for start in range(0, 16 * 64, 16)
        ]
    )
    optimizer = OPTIMIZERS[name](parameters)

    def run():
        for parameter, grad in zip(parameters, next(draws), strict=True):
            parameter.grad = grad
        optimizer.step()
        return {"parameter": parameters[0]}

    for _ in range(_BURN_IN):
        run()
    return run
