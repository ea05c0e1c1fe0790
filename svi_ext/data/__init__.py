"""Graphs for node classification, read from local files."""

from svi_ext.data._graph_data import GraphData
from svi_ext.data._load import load_graph

__all__ = ["GraphData", "load_graph"]
