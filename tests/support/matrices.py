from svi_ext._graph.structure import Pattern


def csr(offsets, columns, values):
    """A planned `Csr` of any shape."""
    return Pattern.planned(offsets, columns).filled(values)
