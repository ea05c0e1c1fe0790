"""Join the two tables into a graph."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from svi_ext.data._checks import UNLABELLED
from svi_ext.data._graph_data import GraphData
from svi_ext.data._labels import encode_labels
from svi_ext.data._spelling import canonical, is_number, loosely
from svi_ext.data._tables.columns import (
    EDGE_ROLES,
    NODE_ROLES,
    Choices,
    NodeColumns,
    find_edge_columns,
    find_node_columns,
    name_test,
    option,
)
from svi_ext.data._tables.features import find_decimal_mark, to_features
from svi_ext.data._tables.layout import read_table
from svi_ext.data._tables.splits import read_splits
from svi_ext.data._tables.table import Table, stripped

_DIGITS = re.compile(r"\d+")
_SUMMARY_ROW = re.compile(r"(grand |sub)?totals?:?|sum|mean|average", re.IGNORECASE)


def read_tables(
    nodes_path: Path,
    edges_path: Path,
    *,
    choices: Choices,
    decimal: str | None,
    unlabelled: str | None,
    with_features: bool,
) -> GraphData:
    nodes = read_table(nodes_path, is_name=name_test(NODE_ROLES, choices), is_value=is_number)
    if not nodes.lines:
        raise ValueError(f"{nodes_path}: has no rows of data")
    columns = find_node_columns(nodes, choices)
    features = columns.features if with_features else []
    decimal = decimal or (find_decimal_mark(nodes, features) if features else ".")
    if decimal == ",":
        nodes.notes.append("decimal commas")
    frame = nodes.read(text=list(columns.roles.values()), numbers=features, decimal=decimal)
    cells = {role: stripped(frame[column]) for role, column in columns.roles.items()}
    ids = cells["id"]
    _check_ids(nodes, columns, ids, frame)
    for role, column in columns.roles.items():
        if nodes.ends_mid_row and column == nodes.width - 1 and role != "id":
            _check_last_cell(nodes, role, cells[role])
    x = to_features(nodes, frame, features, decimal) if features else None
    y, class_names = _read_labels(nodes, columns.roles["label"], cells["label"], unlabelled)
    splits = read_splits(nodes, cells, y)

    id_source = f"{nodes.describe(columns.roles['id'])} of {nodes_path.name}"
    edges, edge_index = _read_edges(edges_path, choices, ids, id_source)
    isolated = torch.bincount(edge_index.flatten(), minlength=len(ids)) == 0
    _check_outer_rows(nodes, cells, isolated, has_features=bool(columns.features))
    if isolated.any():
        edges.notes.append(f"{int(isolated.sum()):,} node(s) have no edge")
    data = GraphData(x=x, edge_index=edge_index, y=y, node_ids=tuple(ids), class_names=class_names)
    notes = tuple(f"{table.path}: {'; '.join(table.notes)}." for table in (nodes, edges))
    return replace(data, notes=notes, **splits)


def _check_ids(nodes: Table, columns: NodeColumns, ids: list[str], frame: pd.DataFrame) -> None:
    column = nodes.describe(columns.roles["id"])
    advice = f"; if {column} is not the id, {option('id=COLUMN')}" * columns.id_is_assumed
    if "" in ids:
        raise ValueError(f"{nodes.where(ids.index(''))}: the id is empty{advice}")
    repeated = pd.Index(ids).duplicated()
    if repeated.any():
        row = int(repeated.argmax())
        first = nodes.row_numbers[ids.index(ids[row])]
        raise ValueError(
            f"{nodes.where(row)}: duplicate id {ids[row]!r}, as in row {first}{advice}"
        )
    # Edges would match a row number just as well as the ids 0..N-1 next to it.
    for other in columns.features[:1] if columns.id_is_assumed else ():
        if other in frame and set(map(str, frame[other].tolist())) == set(ids):
            raise ValueError(
                f"{nodes.path}: {column} or {nodes.describe(other)} could be the id; "
                + option("id=COLUMN,ignore=COLUMN")
            )


def _check_last_cell(nodes: Table, role: str, cells: list[str]) -> None:
    """A cut in the last cell leaves a row of full width, with a new class or an empty cell."""
    last = cells[-1]
    if cells.count(last) == 1 and any(cell.startswith(last) for cell in cells[:-1]):
        raise ValueError(
            f"{nodes.where(-1)}: the file ends in {role} {last!r}, which looks cut short; "
            "if it is whole, add a line break"
        )


def _read_labels(
    nodes: Table, column: int, labels: list[str], unlabelled: str | None
) -> tuple[Tensor, tuple[str, ...]]:
    source = f"{nodes.path}: label {nodes.describe(column)}"
    y, names, marks = encode_labels(labels, unlabelled=unlabelled, source=source, where=nodes.where)
    if marks:
        count = int((y == UNLABELLED).sum())
        nodes.notes.append(f"{count:,} node(s) have no label ({', '.join(map(repr, marks))})")
    sizes = torch.bincount(y[y != UNLABELLED]).tolist()
    # A misspelt label makes a class of its own.
    if lone := [name[:40] for name, size in zip(names, sizes, strict=True) if size == 1]:
        nodes.notes.append(f"{len(lone):,} class(es) have only one node, such as {lone[0]!r}")
    return y, names


def _read_edges(
    path: Path, choices: Choices, ids: list[str], id_source: str
) -> tuple[Table, Tensor]:
    rows = {node: row for row, node in enumerate(ids)}
    # An unknown p17 among p1, p2, ... is a fault to report, and no title or header to skip.
    shapes = set(map(_shape, ids))
    is_role = name_test(EDGE_ROLES, choices)
    edges = read_table(
        path,
        is_name=lambda cell: cell not in rows and is_role(cell),
        is_value=lambda cell: is_number(cell) or _shape(cell) in shapes,
    )
    if not edges.lines:
        raise ValueError(f"{path}: has no edges")
    if edges.names and not any(map(is_role, edges.names)) and any(map(str.isalpha, ids)):
        edges.warn(f"took {edges.names[:4]} for a header, since these are no node ids")
    columns = list(find_edge_columns(edges, choices))
    cells = edges.read(text=columns)[columns].to_numpy().ravel()  # [2 E]
    codes, distinct = pd.factorize(cells)
    ends = [end.strip() for end in distinct]
    if not rows.keys() >= set(ends):
        plain = {canonical(node): row for node, row in rows.items()}
        if len(plain) == len(rows):
            rows = {end: rows.get(end, plain.get(canonical(end), -1)) for end in ends}
            edges.notes.append("matched other spellings of an id, such as 7.0 for 7")
    pairs = np.array([rows.get(end, -1) for end in ends], np.int64)[codes]
    if (unknown := np.flatnonzero(pairs < 0)).size:
        row, side = divmod(int(unknown[0]), 2)
        end = ends[codes[unknown[0]]]
        bare = _bare(end)
        alike = next((node for node in ids if bare and _bare(node) == bare), None)
        raise ValueError(
            f"{edges.where(row)}: unknown id {end[:60]!r} in {edges.describe(columns[side])}: "
            f"it is not in {id_source} ({len(unknown):,} such cell(s) in all); "
            + (f"is it {alike[:60]!r}?" if alike else "add the node or remove the edge")
        )
    return edges, torch.from_numpy(pairs).reshape(-1, 2).T.contiguous()


def _bare(cell: str) -> str:
    """Without what a spreadsheet adds or drops: thousands separators and leading zeros."""
    return re.sub(r"[\s,.']", "", loosely(cell)).lstrip("0")


def _shape(cell: str) -> str:
    return _DIGITS.sub("0", loosely(cell))


def _check_outer_rows(
    nodes: Table, cells: dict[str, list[str]], isolated: Tensor, *, has_features: bool
) -> None:
    """A header or a row of totals can pass for a node, but no edge leads to it."""
    ids, labels = cells["id"], cells["label"]
    if isolated[0] and not (nodes.names or has_features) and labels.count(labels[0]) == 1:
        raise ValueError(
            f"{nodes.where(0)} may be a header or a node; add the header 'id,label', or "
            + option(f"id={ids[0]},label={labels[0]}")
        )
    if isolated[-1] and _SUMMARY_ROW.fullmatch(ids[-1]):
        raise ValueError(f"{nodes.where(-1)}: {ids[-1]!r} looks like a summary row; remove it")
