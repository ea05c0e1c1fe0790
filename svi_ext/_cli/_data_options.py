"""The options that choose a graph, and the account of what was read and assumed."""

import argparse
from collections.abc import Iterator
from typing import Any

from svi_ext.data import GraphData, load_graph
from svi_ext.data._generate import generate_citation_graph


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("data")
    group.add_argument(
        "--data",
        metavar="PATH",
        help="folder in OGB's raw layout or Planetoid's (default: a generated citation-like graph)",
    )
    group.add_argument(
        "--random-features",
        type=int,
        metavar="N",
        help="use N random stand-in features, for a graph that has none",
    )


def load(args: argparse.Namespace) -> tuple[GraphData, dict[str, Any]]:
    """The graph that the options ask for, and a summary of it fit for JSON."""
    if args.data == "":  # As from an unset shell variable.
        raise ValueError("--data is empty; give a folder, or leave it out for a generated graph")
    if args.data is None:
        if args.random_features is not None:
            raise ValueError("--random-features needs --data: the generated graph has features")
        data, features = generate_citation_graph(seed=args.seed), "generated"
    else:
        data = load_graph(args.data, random_features=args.random_features, seed=args.seed)
        features = "file" if args.random_features is None else "random"
    if data.x is None:
        raise ValueError(
            f"{args.data} has no node features; pass --random-features N to train on N stand-ins"
        )
    return data, {
        "path": args.data,
        "num_nodes": data.num_nodes,
        "num_edges": data.edge_index.shape[1],
        "num_features": data.x.shape[1],
        "num_classes": data.num_classes,
        "features": features,
        "split": "random" if data.train_index is None else "file",
        "symmetrised": not args.directed,
    }


def explain(summary: dict[str, Any], *, seed: int) -> Iterator[str]:
    yield (
        "{source}: {num_nodes:,} nodes, {num_edges:,} edges, {num_features:,} features, "
        "{num_classes:,} classes."
    ).format(source=summary["path"] or "No --data, so using a generated citation graph", **summary)
    if summary["features"] == "random":
        yield "Using random stand-in features: accuracy says nothing about the real ones."
    if summary["symmetrised"]:
        yield "Symmetrised the graph (--directed keeps the edges as they are)."
    if summary["split"] == "random":
        yield f"The data has no split: drew a random 60/20/20 split with seed {seed}."
