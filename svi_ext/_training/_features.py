"""Bring features to the size that the default learning rate suits."""

import math

import torch
from torch import Tensor

SCALINGS = ("global", "rows", None)

# The row norms on which the defaults were chosen: about Cora's, and the generated graph's.
# PubMed's is 0.25.
_SPARSE_ROW_NORM, _DENSE_ROW_NORM = 4, 8


def scale_features(x: Tensor, scaling: str | None) -> tuple[Tensor, float]:
    """The features to train on, and the factor in them that a first weight can take over."""
    if scaling == "rows":
        sums = x.abs().sum(dim=1, keepdim=True)
        return x / sums.masked_fill(sums == 0, 1), 1.0
    if scaling is None:
        return x, 1.0
    # By parts, to make no float64 copy of the whole.
    parts = (float(torch.linalg.vector_norm(rows, dtype=torch.float64)) for rows in x.split(4096))
    row_norm = math.hypot(*parts) / math.sqrt(len(x))
    target = _DENSE_ROW_NORM if 2 * int(x.count_nonzero()) > x.numel() else _SPARSE_ROW_NORM
    # Three digits, so that the factor is the printed one, whatever order the sums took.
    factor = float(f"{target / row_norm:.3g}") if row_norm else 1.0
    return x * factor, factor
