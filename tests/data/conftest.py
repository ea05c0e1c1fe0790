import gzip
import pickle
from collections import defaultdict

import numpy as np
import pytest
import scipy.sparse

OGB_FILES = {
    "raw/num-node-list": "5\n",
    "raw/num-edge-list": "4\n",
    "raw/edge": "0,1\n1,0\n2,1\n3,0\n",
    "raw/node-label": "0\n1\n2\n1\nnan\n",
    "raw/node-feat": "0.5,-1\n1e-3,2\n3,4\n5,6\n7,8.25\n",
    "split/time/train": "1\n0\n",
    "split/time/valid": "2\n",
    "split/time/test": "3\n",
}


@pytest.fixture
def ogb_folder(tmp_path):
    """Five nodes, of which the last is isolated and unlabelled."""
    for name, text in OGB_FILES.items():
        path = tmp_path / "ogb" / f"{name}.csv.gz"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(text.encode()))
    return tmp_path / "ogb"


@pytest.fixture
def planetoid_folder(tmp_path):
    """Six nodes. Test nodes 5 and 3 are listed out of order, and node 4 is in no block."""
    one_hot = np.eye(2, dtype=np.int32)
    parts = {
        "allx": scipy.sparse.csr_matrix([[1.0, 0], [0, 2], [3, 3]]),
        "tx": scipy.sparse.csr_matrix([[5.0, 0], [0, 4]]),
        "ally": np.asfortranarray(one_hot[[0, 1, 1]]),
        "ty": one_hot[[1, 0]].astype(">i4"),
        "y": one_hot[[0, 1]],
        "graph": defaultdict(list, {0: [1, 1], 1: [0], 2: [2], 3: [5], 4: [], 5: []}),
    }
    raw = tmp_path / "Toy" / "raw"
    raw.mkdir(parents=True)
    for part, value in parts.items():
        (raw / f"ind.toy.{part}").write_bytes(pickle.dumps(value, protocol=4))
    (raw / "ind.toy.test.index").write_text("5\n3\n")
    return raw.parent


@pytest.fixture
def tables(tmp_path):
    """Writes ``nodes.csv`` and ``edges.csv``, and returns their folder."""

    def write(nodes=None, edges=None):
        nodes = "id,f,label\n1,0.5,cat\n2,1.5,dog\n3,2.5,cat\n" if nodes is None else nodes
        edges = "source,target\n1,2\n2,3\n" if edges is None else edges
        for name, text in (("nodes.csv", nodes), ("edges.csv", edges)):
            (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path

    return write
