"""Bayesian filters for streams whose distribution changes."""

from svi_ext.filters._hafvf import HAFVF, Estimate

__all__ = ["HAFVF", "Estimate"]
