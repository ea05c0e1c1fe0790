"""Tracks a level through an outlier and a jump, and plots it: `change_point.py [OUT.png]`."""

import sys

import numpy as np
from matplotlib.figure import Figure

from svi_ext.filters import HAFVF


def main(path="change_point.png"):
    level = np.repeat([0.0, 10.0], 100)
    x = level + np.random.default_rng(0).standard_normal(len(level))
    x[50] = 5  # an outlier
    x[150:160] = np.nan  # missing

    estimates = {
        "HAFVF": HAFVF("gaussian").filter(x),
        # So confident a prior holds the weight at its mean.
        "fixed weight 0.9": HAFVF("gaussian", weight_prior=(9e8, 1e8)).filter(x),
    }

    figure = Figure(figsize=(8, 5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    top.plot(x, ".", color="0.7", label="generated observations")
    top.plot(level, "k--", linewidth=1, label="true level")
    for name, estimate in estimates.items():
        mean = estimate.mean.numpy()
        top.plot(mean, label=name)
        bottom.plot(estimate.weight.numpy())
        print(f"{name}: RMSE {np.sqrt(np.mean((mean - level) ** 2)):.2f}")
    top.set(ylabel="posterior mean")
    top.legend()
    bottom.set(xlabel="time", ylabel="share of the past kept", ylim=(0, 1))
    figure.savefig(path)
    print(f"Wrote {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
