import subprocess
import sys

import pytest
import torch

from svi_ext.data import load_graph

READ_TWICE_IN_ISOLATION = """
import os, sys

sys.modules["scipy"] = None
os.close(0)

import torch
from svi_ext.data import load_graph

def refuse_sockets(event, args):
    if event.startswith("socket."):
        raise SystemExit(f"used the network: {event}")

sys.addaudithook(refuse_sockets)
for folder in sys.argv[1:]:
    first, second = load_graph(folder), load_graph(folder)
    print(torch.equal(first.x, second.x) and torch.equal(first.edge_index, second.edge_index))
"""


def test_needs_no_network_input_or_scipy_and_writes_nothing(ogb_folder, planetoid_folder, tmp_path):
    def snapshot():
        return {
            p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in tmp_path.rglob("*")
        }

    before = snapshot()
    command = [sys.executable, "-c", READ_TWICE_IN_ISOLATION, ogb_folder, planetoid_folder]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["True", "True"], done.stderr
    assert snapshot() == before


def test_random_features_follow_the_seed_alone(ogb_folder):
    state = torch.get_rng_state()
    first, again, other = (load_graph(ogb_folder, random_features=7, seed=s).x for s in (1, 1, 2))
    assert (first.shape, first.dtype) == ((5, 7), torch.float32)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("option", "value"),
    [("random_features", 0), ("random_features", True), ("random_features", 1.5), ("seed", -1)],
)
def test_bad_options_are_named(ogb_folder, option, value):
    with pytest.raises((TypeError, ValueError), match=f"{option} must be (an integer|at least)"):
        load_graph(ogb_folder, **{option: value})


def test_a_wrong_path_says_what_is_expected(planetoid_folder):
    with pytest.raises(FileNotFoundError, match="nowhere: no such folder"):
        load_graph(planetoid_folder / "nowhere")
    with pytest.raises(ValueError, match="this is a file"):
        load_graph(planetoid_folder / "raw/ind.toy.y")
    with pytest.raises(ValueError, match=r"found neither .* try one of .*Toy"):
        load_graph(planetoid_folder.parent)
