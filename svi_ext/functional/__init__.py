"""Autograd Functions over the back ends' primitives. The SVI algebra is written here, once."""

from svi_ext.functional._aggregate import Preaggregated, aggregate, preaggregate

__all__ = ["Preaggregated", "aggregate", "preaggregate"]
