"""The error measure: max|got - want| / max|want|, for each tensor."""

import torch

TOLERANCES = {
    torch.float64: 1e-10,
    torch.float32: 1e-4,
    # A layer rounds at most four times on the way to any result.
    torch.bfloat16: 4 * torch.finfo(torch.bfloat16).eps,
    torch.float16: 4 * torch.finfo(torch.float16).eps,
}


def _largest(tensor):
    return tensor.detach().abs().max().item() if tensor.numel() else 0.0


def assert_close(got, want, tolerance=None, *, scale=None, name="the result"):
    """The tolerance is that of `got`'s dtype by default. A NaN always fails."""
    assert got.shape == want.shape, name
    tolerance = TOLERANCES.get(got.dtype, 0) if tolerance is None else tolerance
    scale = _largest(want) if scale is None else scale
    difference = _largest(got.cpu().double() - want.cpu().double())
    assert difference <= tolerance * scale, f"{name} is off by {difference:.2e} in {scale:.2e}"


def assert_all_close(got, want, tolerance=None):
    """Compares two dicts of tensors, as `steps.results` makes them."""
    assert got.keys() == want.keys()
    largest = max((_largest(want[name]) for name in want if name.endswith(".grad")), default=0)
    for name in want:
        # A later batch norm can cancel a bias exactly. The oracle's gradient is then rounding
        # noise, which gives no scale, so the other gradients do.
        cancelled = name.endswith("bias.grad") and _largest(want[name]) < 1e-13 * largest
        scale = largest if cancelled else None
        assert_close(got[name], want[name], tolerance, scale=scale, name=name)


def assert_all_equal(got, want):
    assert got.keys() == want.keys()
    for name in want:
        assert torch.equal(got[name], want[name]), name
