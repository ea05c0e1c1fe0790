import os
import pickle

import numpy as np
import pytest
import torch

from svi_ext.data import load_graph


@pytest.mark.parametrize("subfolder", ["", "raw"])
def test_reads_every_part(planetoid_folder, subfolder):
    data = load_graph(planetoid_folder / subfolder)
    assert data.x.tolist() == [[1, 0], [0, 2], [3, 3], [0, 4], [0, 0], [5, 0]]
    assert data.y.tolist() == [0, 1, 1, 0, -1, 1]
    assert sorted(data.edge_index.T.tolist()) == [[0, 1], [1, 0], [3, 5]]
    splits = (data.train_index, data.val_index, data.test_index)
    assert [ids.tolist() for ids in splits] == [[0, 1], [2], [3, 5]]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("name", "edges", "train_nodes", "unlabelled"),
    [("Cora", 10_556, 140, 0), ("CiteSeer", 9_104, 120, 15), ("PubMed", 88_648, 60, 0)],
)
def test_real_data_matches_its_counts_and_pyg(data_root, name, edges, train_nodes, unlabelled):
    folder = data_root / "planetoid" / name
    data = load_graph(folder)
    assert (data.edge_index.shape[1], len(data.train_index)) == (edges, train_nodes)
    assert (data.y == -1).sum() == unlabelled

    pyg = pytest.importorskip("torch_geometric.io").read_planetoid_data(str(folder / "raw"), name)
    assert torch.equal(data.x, pyg.x)
    assert torch.equal(data.edge_index, pyg.edge_index)
    assert torch.equal(data.y.clamp(min=0), pyg.y)  # PyG puts unlabelled nodes in class 0.
    for split in ("train", "val", "test"):
        assert torch.equal(getattr(data, f"{split}_index"), pyg[f"{split}_mask"].nonzero()[:, 0])


def test_a_pickle_cannot_run_code(planetoid_folder, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (planetoid_folder / "raw/ind.toy.graph").write_bytes(pickle.dumps(MakesFolder()))
    with pytest.raises(ValueError, match=r"ind\.toy\.graph: .*mkdir, which is not allowed"):
        load_graph(planetoid_folder)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("part", "value", "cause"),
    [
        ("ally", np.ones((2, 2)), "2 rows, but ind.toy.allx has 3"),
        ("tx", np.ones((2, 3)), "3 columns, but ind.toy.allx has 2"),
        ("tx", np.full((2, 2), np.nan), "row 1 holds NaN"),
        ("tx", np.full((2, 2), None), "values are of type object"),
        ("tx", np.ones(2), r"shape is \[2\]"),
        ("tx", [1, 2], "holds a list"),
        ("y", np.ones((2, 2)), "differs from the first rows"),
        ("graph", {0: [9]}, "node id 9 is outside"),
        ("graph", {0: [1.5]}, "not all integers"),
        ("test.index", "5\n", "1 rows, but ind.toy.tx has 2"),
        ("test.index", "5\n5\n", "node 5 is listed twice"),
        ("test.index", "5\n0\n", "node 0 is not a test node"),
        ("test.index", "5\n6\n", "node id 6 is outside"),
        ("allx", "<!DOCTYPE html>", "not a whole Planetoid matrix"),
    ],
)
def test_a_broken_file_is_named_with_the_cause(planetoid_folder, part, value, cause):
    content = value.encode() if isinstance(value, str) else pickle.dumps(value, protocol=4)
    (planetoid_folder / f"raw/ind.toy.{part}").write_bytes(content)
    with pytest.raises(ValueError, match=rf"ind\.toy\.{part}: .*{cause}"):
        load_graph(planetoid_folder)


@pytest.mark.parametrize("part", ["allx", "graph"])
def test_a_truncated_pickle_is_refused(planetoid_folder, part):
    path = planetoid_folder / f"raw/ind.toy.{part}"
    whole = path.read_bytes()
    for size in range(0, len(whole), 7):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=rf"ind\.toy\.{part}: not a whole"):
            load_graph(planetoid_folder)


def test_a_missing_file_is_named(planetoid_folder):
    (planetoid_folder / "raw/ind.toy.ty").unlink()
    with pytest.raises(FileNotFoundError, match=r"ind\.toy\.ty: missing"):
        load_graph(planetoid_folder)


def test_does_not_guess_between_two_data_sets(planetoid_folder):
    (planetoid_folder / "raw/ind.other.graph").touch()
    with pytest.raises(ValueError, match=r"several data sets \(other, toy\)"):
        load_graph(planetoid_folder)
