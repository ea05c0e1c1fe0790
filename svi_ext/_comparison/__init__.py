"""SVI, backprop and warm start on equal terms."""

from svi_ext._comparison._compare import compare
from svi_ext._comparison._result import Comparison

__all__ = ["Comparison", "compare"]
