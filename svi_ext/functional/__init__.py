"""Autograd Functions over the back ends' primitives. The SVI algebra is written here, once."""

from svi_ext.functional._aggregate import aggregate
from svi_ext.functional._preaggregate import Preaggregated, preaggregate

__all__ = ["Preaggregated", "aggregate", "preaggregate"]
