"""One command-line option for each field of ``Settings``."""

import argparse
from dataclasses import fields

from svi_ext._training._settings import CHOICES, Settings

_HELP = {
    "rule": "how parameter directions are computed",
    "layers": "number of graph convolutions",
    "hidden": "width of the hidden layers",
    "activation": "activation of the hidden layers",
    "norm": "normalisation of the hidden layers",
    "dropout": "dropout after each hidden layer",
    "loss": "cross-entropy on logits, or squared error after softmax as in the paper",
    "epochs": "number of full-batch steps",
    "lr": "learning rate of SGD",
    "momentum": "Nesterov momentum",
    "weight_decay": "L2 penalty",
    "directed": "keep the edges' direction instead of symmetrising",
    "seed": "seed of the weights, dropout and any drawn data",
    "device": "torch device to train on, such as cuda or cuda:1",
    "backend": "back end that runs the layers",
    "cuda_graph": "capture the step as a CUDA graph, and replay it",
}

_WORD_FOR_NONE = {"activation": "none", "norm": "none", "backend": "auto"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model and training")
    for field in fields(Settings):
        name, flag = field.name, "--" + field.name.replace("_", "-")
        default = _WORD_FOR_NONE[name] if field.default is None else field.default
        text = f"{_HELP[name]} (default: {default})"
        if isinstance(default, bool):
            group.add_argument(flag, action="store_true", help=_HELP[name])
        elif name in CHOICES:
            choices = [choice or _WORD_FOR_NONE[name] for choice in CHOICES[name]]
            group.add_argument(flag, choices=choices, default=default, help=text)
        else:
            metavar = {int: "N", float: "X", str: "NAME"}[type(default)]
            group.add_argument(
                flag, type=type(default), default=default, metavar=metavar, help=text
            )


def settings_from(args: argparse.Namespace) -> Settings:
    options = {field.name: getattr(args, field.name) for field in fields(Settings)}
    for name, word in _WORD_FOR_NONE.items():
        if options[name] == word:
            options[name] = None
    return Settings(**options)
