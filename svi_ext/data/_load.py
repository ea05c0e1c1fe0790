"""Recognise a folder's layout and hand it to the reader."""

import os
from dataclasses import replace
from pathlib import Path

from svi_ext._checks import check_count
from svi_ext.data._graph_data import GraphData
from svi_ext.data._ogb import is_ogb, read_ogb
from svi_ext.data._planetoid import is_planetoid, read_planetoid
from svi_ext.data._random import draw_features


def load_graph(
    path: str | os.PathLike[str], *, random_features: int | None = None, seed: int = 0
) -> GraphData:
    """Read a graph in OGB's raw layout or Planetoid's.

    Loading writes nothing, needs no network and runs no code from the files.

    Args:
        path: The data set's folder, or its ``raw`` folder.
        random_features: Use this many standard normal features in place of the data's own.
            They are stand-ins: good for timing, while accuracy on them says little.
        seed: Seed of the random features.

    Raises:
        FileNotFoundError: The folder, or a file that its layout needs, is missing.
        ValueError: A file is broken or disagrees with another. The message names it.
    """
    if isinstance(random_features, bool):
        raise TypeError("random_features must be an integer, the number of features; got bool")
    if random_features is not None:
        random_features = check_count("random_features", random_features, 1)
    seed = check_count("seed", seed, 0)
    data = _read(Path(path).expanduser(), with_features=random_features is None)
    if random_features is None:
        return data
    return replace(data, x=draw_features(data.num_nodes, random_features, seed=seed))


def _read(folder: Path, *, with_features: bool) -> GraphData:
    if not folder.exists():
        raise FileNotFoundError(f"{folder}: no such folder")
    if not folder.is_dir():
        raise ValueError(f"{folder}: this is a file; give the data set's unpacked folder")
    for raw in (folder / "raw", folder):
        if is_ogb(raw):
            return read_ogb(raw, with_features=with_features)
        if is_planetoid(raw):
            return read_planetoid(raw)
    inside = ", ".join(sorted(str(raw.parent) for raw in folder.glob("*/raw")))
    raise ValueError(
        f"{folder}: found neither OGB's raw/edge.csv.gz nor Planetoid's raw/ind.NAME.* files"
        + (f"; try one of {inside}" if inside else "")
    )
