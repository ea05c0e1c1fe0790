"""`load_graph` on arxiv with a full-size feature file of stand-in values."""

import gzip
from dataclasses import replace

import numpy as np
import pytest
import torch
from workloads import arxiv_or_stand_in, folder_of

from svi_ext.data import load_graph
from svi_ext.data._generate import ARXIV_SIZE, generate_citation_graph
from svi_ext.data._random import draw_split

TARGET_SECONDS = 10
SPLITS = ("train", "valid", "test")


@pytest.fixture(scope="module", params=[arxiv_or_stand_in()])
def graph(request):
    if request.param == "arxiv":
        return load_graph(folder_of("arxiv"))
    data = generate_citation_graph(**ARXIV_SIZE)
    train, val, test = draw_split(data.y, seed=0)
    return replace(data, train_index=train, val_index=val, test_index=test)


@pytest.fixture(scope="module")
def features(graph):
    """Values `[N, 128]` with six decimals, and their rows as text."""
    x = np.random.default_rng(0).normal(0, 0.2, (graph.num_nodes, 128)).round(6)
    template = ",".join(["%.6f"] * 128)
    return torch.from_numpy(x).float(), [template % tuple(row.tolist()) for row in x]


def splits_of(graph):
    indices = graph.train_index, graph.val_index, graph.test_index
    return {name: ids.numpy() for name, ids in zip(SPLITS, indices, strict=True)}


def write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = "".join(f"{line}\n" for line in lines).encode()
    path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)


def write_ogb(folder, graph, rows):
    files = {
        "raw/num-node-list": [graph.num_nodes],
        "raw/num-edge-list": [graph.edge_index.shape[1]],
        "raw/edge": map("{},{}".format, *graph.edge_index.tolist()),
        "raw/node-label": graph.y.tolist(),
        "raw/node-feat": rows,
        **{f"split/time/{name}": ids for name, ids in splits_of(graph).items()},
    }
    for name, lines in files.items():
        write(folder / f"{name}.csv.gz", lines)


def write_tables(folder, graph, rows, suffix):
    """With text ids in no order, and text labels."""
    ids = np.array([f"p{n}" for n in np.random.default_rng(0).permutation(graph.num_nodes)], object)
    parts = np.full(graph.num_nodes, "", object)
    for name, members in splits_of(graph).items():
        parts[members] = name
    header = ",".join(["id", *(f"f{n}" for n in range(128)), "label", "split"])
    nodes = map("{},{},topic {:02},{}".format, ids, rows, graph.y.tolist(), parts)
    write(folder / f"nodes{suffix}", [header, *nodes])
    edges = map("{},{}".format, *ids[graph.edge_index.numpy()])
    write(folder / f"edges{suffix}", ["source,target", *edges])


@pytest.mark.parametrize("form", ["ogb", ".csv", ".csv.gz"])
def test_loading(request, benchmark, tmp_path, graph, features, form):
    x, rows = features
    if form == "ogb":
        write_ogb(tmp_path, graph, rows)
    else:
        write_tables(tmp_path, graph, rows, form)
    data = benchmark.pedantic(load_graph, [tmp_path], rounds=request.config.getoption("--rounds"))
    assert torch.equal(data.x, x)
    for name in ("edge_index", "y", "train_index", "val_index", "test_index"):
        assert torch.equal(getattr(data, name), getattr(graph, name))
    assert benchmark.stats["median"] < TARGET_SECONDS
