"""SVI for an existing model: its forward is traced, cut into layers, and run layer by layer."""

from svi_ext._conversion.convert import convert, describe, revert
from svi_ext._conversion.verify import verify

__all__ = ["convert", "describe", "revert", "verify"]
