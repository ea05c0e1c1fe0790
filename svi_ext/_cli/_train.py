"""``svi-ext train``: train a GCN on one graph."""

import argparse
from dataclasses import asdict
from typing import Any

from svi_ext._cli import _data_options, _training_options
from svi_ext._cli._console import epoch_progress, say
from svi_ext._training import train

HELP = "train a GCN to classify the nodes of a graph"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _data_options.add_arguments(parser)
    _training_options.add_arguments(parser)


def run(args: argparse.Namespace) -> dict[str, Any]:
    settings = _training_options.settings_from(args)
    data, summary = _data_options.load(args)
    for line in _data_options.explain(summary, seed=settings.seed):
        say(line)
    with epoch_progress(settings.epochs) as advance:
        result = train(data, **asdict(settings), on_epoch=advance)
    return {
        "backend": result.backend,
        "rule": settings.rule,
        "loss": result.loss,
        "val_accuracy": result.val_accuracy,
        "test_accuracy": result.test_accuracy,
        "best_epoch": result.best_epoch,
        "epochs": settings.epochs,
        "seconds": result.seconds,
        "data": summary,
        "settings": asdict(settings),
    }


def render(report: dict[str, Any]) -> str:
    caveat = {"file": "", "random": " on stand-in features", "generated": " on a generated graph"}
    return (
        f"Test accuracy {report['test_accuracy']:.1%}{caveat[report['data']['features']]}, at the "
        f"best validation epoch ({report['best_epoch']}, with {report['val_accuracy']:.1%}).\n"
        f"Rule {report['rule']}, back end {report['backend']}, {report['epochs']} epochs in "
        f"{report['seconds']:.1f} s, last loss {report['loss']:.4f}."
    )
