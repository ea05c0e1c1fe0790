"""Planetoid's layout (Cora, CiteSeer, PubMed) with the public split.

``allx`` and ``ally`` describe the first nodes, of which those in ``y`` train and the next 500
validate. Row i of ``tx`` and ``ty`` describes the node on line i of ``test.index``.
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from svi_ext.data._checks import UNLABELLED, check_finite, check_node_ids, check_splits
from svi_ext.data._csv import read_numbers
from svi_ext.data._graph_data import GraphData
from svi_ext.data._memory import check_fits
from svi_ext.data._pickles import read_adjacency, read_matrix

_MATRICES = ("allx", "ally", "tx", "ty", "y")
_PARTS = (*_MATRICES, "graph", "test.index")
_VALIDATION_NODES = 500


def is_planetoid(raw: Path) -> bool:
    return bool(_data_set_names(raw))


def read_planetoid(raw: Path) -> GraphData:
    paths = _find_parts(raw)
    tables = {part: read_matrix(paths[part]) for part in _MATRICES}
    tables["test.index"] = read_numbers(paths["test.index"], np.int64, columns=1)
    _check_tables(tables, paths)
    test_index = tables["test.index"].flatten()
    num_train, num_leading = len(tables["y"]), len(tables["allx"])

    edges, num_listed = read_adjacency(paths["graph"])
    num_nodes = max(num_listed, num_leading + len(test_index))
    check_node_ids(paths["graph"], edges, num_nodes)
    check_node_ids(paths["test.index"], test_index, num_nodes)
    if (test_index < num_leading).any():
        raise ValueError(
            f"{paths['test.index']}: node {int(test_index.min())} is not a test node, "
            f"since {paths['allx'].name} describes the first {num_leading}"
        )

    def assemble(leading: str, test: str) -> Tensor:
        # CiteSeer has nodes in neither block. They keep zero features and get no label.
        width = tables[leading].shape[1]
        check_fits(f"{paths[leading]}: {num_nodes:,} x {width:,} values", 4 * num_nodes * width)
        rows = tables[leading].new_zeros(num_nodes, width)
        rows[:num_leading], rows[test_index] = tables[leading], tables[test]
        return rows

    one_hot = assemble("ally", "ty")
    y = torch.where(one_hot.any(dim=1), one_hot.argmax(dim=1), UNLABELLED)
    splits = {
        str(paths["y"]): torch.arange(num_train),
        str(paths["ally"]): torch.arange(num_leading)[num_train : num_train + _VALIDATION_NODES],
        str(paths["test.index"]): test_index.sort().values,
    }
    check_splits(splits, y)
    train, val, test = splits.values()
    return GraphData(
        x=assemble("allx", "tx"),
        edge_index=_without_loops_and_duplicates(edges, num_nodes),
        y=y,
        train_index=train,
        val_index=val,
        test_index=test,
        notes=(f"{raw}: Planetoid's public split, without self loops and repeated edges.",),
    )


def _data_set_names(raw: Path) -> list[str]:
    return sorted(
        {
            path.name.removeprefix("ind.").removesuffix(f".{part}")
            for part in _PARTS
            for path in raw.glob(f"ind.*.{part}")
        }
    )


def _find_parts(raw: Path) -> dict[str, Path]:
    names = _data_set_names(raw)
    if len(names) > 1:
        raise ValueError(
            f"{raw}: holds several data sets ({', '.join(names)}); give each its own folder"
        )
    paths = {part: raw / f"ind.{names[0]}.{part}" for part in _PARTS}
    for path in paths.values():
        if not path.is_file():
            raise FileNotFoundError(f"{path}: missing, and Planetoid's layout needs it")
    return paths


def _check_tables(tables: dict[str, Tensor], paths: dict[str, Path]) -> None:
    for part in _MATRICES:
        check_finite(paths[part], tables[part])
    for part, other, dim in (
        ("ally", "allx", 0),
        ("ty", "tx", 0),
        ("test.index", "tx", 0),
        ("tx", "allx", 1),
        ("ty", "ally", 1),
    ):
        size, expected = tables[part].shape[dim], tables[other].shape[dim]
        if size != expected:
            raise ValueError(
                f"{paths[part]}: has {size} {('rows', 'columns')[dim]}, "
                f"but {paths[other].name} has {expected}"
            )
    if not torch.equal(tables["y"], tables["ally"][: len(tables["y"])]):
        raise ValueError(f"{paths['y']}: differs from the first rows of {paths['ally'].name}")


def _without_loops_and_duplicates(edges: Tensor, num_nodes: int) -> Tensor:
    """The files hold a few of each. Published figures are for the graphs without them."""
    source, target = edges[:, edges[0] != edges[1]]
    keys = (target * num_nodes + source).unique()
    return torch.stack([keys % num_nodes, keys // num_nodes])
