"""AdaFVF's step on the Triton kernels."""

from svi_ext._backends.adafvf.operands import Operands, Settings, address_table, flat_settings
from svi_ext.kernels import adafvf


def step(tensors: list[Operands], settings: Settings) -> None:
    first = tensors[0].parameter
    adafvf.step(address_table(tensors), flat_settings(settings, first.dtype), settings.exact, first)
