"""Converted models against the original, and against layers built by hand."""

from functools import partial

import converted
import pytest
import torch
from workloads import arxiv_or_stand_in, step_inputs

from svi_ext._benchmark.run import tolerance


@pytest.mark.parametrize("layout", ["contiguous_format", "channels_last"])
@pytest.mark.parametrize("norm", [True, False], ids=["batch_norm", "no_norm"])
def test_converted_vgg(contest, norm, layout):
    generator = torch.Generator().manual_seed(0)
    inputs = {
        "images": torch.randn(64, 3, 32, 32, generator=generator),  # random stand-ins
        "labels": torch.randint(10, (64,), generator=generator),
        "norm": norm,
        "layout": layout,
    }
    entries = {form: partial(converted.vgg, form=form) for form in ("svi", "original")}
    # The output and the head's gradient are what the two rules share.
    contest(entries, inputs, agree=[("svi", "original")], tolerance=tolerance)


@pytest.mark.parametrize("graph", [arxiv_or_stand_in()])
def test_converted_gcn(contest, graph):
    forms = "converted", "by hand", "preaggregated"
    entries = {form: partial(converted.gcn, form=form) for form in forms}
    agree = [("converted", form) for form in forms[1:]]
    contest(entries, step_inputs(graph, 256), agree=agree, tolerance=tolerance)
