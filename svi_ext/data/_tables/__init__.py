"""A graph as a table of nodes and a table of edges. Importing this package imports pandas."""

from svi_ext.data._tables.graph import read_tables

__all__ = ["read_tables"]
