"""One parameter's AdaFVF state, and the checks that let kernels take it as raw memory."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor

from svi_ext._backends.adafvf.operands import Operands, Settings
from svi_ext._backends.primitives import sum_dtype
from svi_ext._checks import FLOAT_DTYPES, check_dense

_SCALARS = (8,)


def _layout(parameter: Tensor) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    by_element = parameter.shape, sum_dtype(parameter.dtype)
    return {
        "mu": by_element,
        "beta": by_element,
        "scalars": (_SCALARS, torch.float64),
        "skipped": ((), torch.int64),
    }


def check_parameter(parameter: Tensor) -> None:
    if parameter.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"AdaFVF needs float32, float64, bfloat16 or float16 parameters; got {parameter.dtype}"
        )
    grad = parameter.grad
    assert grad is not None
    check_dense("a parameter of AdaFVF", parameter)
    check_dense("a gradient for AdaFVF", grad)
    if not (parameter.data_ptr() and grad.data_ptr()):
        raise TypeError(
            "AdaFVF needs tensors that hold their own elements, unlike a sharded or a meta tensor; "
            f"got a {type(parameter).__name__} on {parameter.device}"
        )
    if grad.shape != parameter.shape or grad.device != parameter.device:
        raise ValueError(
            f"a parameter is {_describe(parameter)} but its gradient {_describe(grad)}"
        )


def initial(parameter: Tensor, settings: Settings) -> dict[str, Tensor]:
    dtype, scalars = (
        sum_dtype(parameter.dtype),
        [0, settings.alpha0, *chain(*settings.hierarchy.priors)],
    )
    on_host = torch.tensor(scalars, dtype=torch.float64, device="cpu")
    return {
        "mu": torch.zeros_like(parameter, dtype=dtype),
        "beta": torch.full_like(parameter, settings.beta0, dtype=dtype),
        "scalars": on_host.to(parameter.device, non_blocking=True),
        "skipped": parameter.new_zeros((), dtype=torch.int64),
    }


def loaded(parameter: Tensor, saved: dict[str, Any]) -> dict[str, Tensor]:
    """A copy of a saved state, on the parameter's device."""
    state = {}
    for key, (shape, dtype) in _layout(parameter).items():
        value = saved.get(key)
        if not isinstance(value, Tensor) or value.shape != shape:
            raise ValueError(
                f"the saved {key!r} of a parameter of shape {list(parameter.shape)} must be a "
                f"tensor of shape {list(shape)}; it is {_describe(value)}"
            )
        state[key] = value.detach().to(parameter.device, dtype, copy=True)
    return state


def operands(
    parameter: Tensor, state: dict[str, Any], copies: list[tuple[Tensor, Tensor]]
) -> Operands:
    """Contiguous forms, with parameter and gradient of one dtype. For each that had to be copied,
    `copies` gets the (original, copy) to write back after the step."""
    device, grad, tensors = parameter.device, parameter.grad, []
    assert grad is not None
    for key, (shape, dtype) in _layout(parameter).items():
        value = state.get(key)
        if not (
            isinstance(value, Tensor)
            and (value.shape, value.dtype, value.device) == (shape, dtype, device)
            and value.data_ptr()
        ):
            raise ValueError(
                f"a parameter is {_describe(parameter)} but its state {key!r} is "
                f"{_describe(value)}; after moving or casting a model, call "
                "optimizer.load_state_dict(optimizer.state_dict())"
            )
        tensors.append(value)
    found = Operands(parameter, grad, *tensors)
    if grad.dtype == parameter.dtype and all(map(Tensor.is_contiguous, found)):
        return found

    def contiguous(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        copy = tensor.to(dtype).contiguous()
        if copy is not tensor:
            copies.append((tensor, copy))
        return copy

    # In the parameter's own order of dimensions, a channels-last one needs no copy.
    order = sorted(range(parameter.ndim), key=parameter.stride, reverse=True)
    dtype = parameter.dtype if grad.dtype == parameter.dtype else found.mu.dtype
    return Operands(
        contiguous(parameter.permute(order), dtype),
        grad.permute(order).to(dtype).contiguous(),
        contiguous(found.mu.permute(order), found.mu.dtype),
        contiguous(found.beta.permute(order), found.mu.dtype),
        contiguous(found.scalars, torch.float64),
        found.skipped,
    )


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{list(value.shape)} of {value.dtype} on {value.device}"
    return "missing" if value is None else f"a {type(value).__name__}"
