"""Triton kernels and their launchers, installed as `svi_ext.kernels`."""
