"""``svi-ext train``: train a GCN on one graph."""

import argparse
from typing import Any

from svi_ext._cli import _data_options, _training_options
from svi_ext._cli._console import progress, say
from svi_ext._training._run import Run
from svi_ext._training._run_folder import CHECKPOINT, open_run_folder

HELP = "train a GCN to classify the nodes of a graph"

_REMARK = "loss {loss:.4f}, val {val_accuracy:.1%}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _data_options.add_arguments(parser)
    _training_options.add_arguments(parser)
    group = _training_options.add_output_arguments(parser, "a checkpoint, metrics and predictions")
    group.add_argument(
        "--resume", action="store_true", help="continue the run in --out; repeat its options"
    )


def run(args: argparse.Namespace) -> dict[str, Any]:
    settings = _training_options.settings_from(args)
    with (
        open_run_folder(args.out, settings, resume=args.resume, overwrite=args.overwrite) as folder,
        settings.backend_scope(),
    ):
        data, summary = _data_options.load(args)
        for line in _data_options.explain(summary, seed=settings.seed):
            say(line)
        training = Run(data, settings, folder, data=summary)
        for line in _training_options.explain_scaling(settings, training.task.feature_scale):
            say(line)
        if training.epochs_done:
            say(f"Resuming after epoch {training.epochs_done}.")
        try:
            with progress(settings.epochs, "epoch", done=training.epochs_done) as advance:
                result = training.finish(lambda epoch: advance(_REMARK.format(**epoch)))
        except (KeyboardInterrupt, FloatingPointError) as stop:
            if folder is not None:
                advice = "; add --resume to continue" if isinstance(stop, KeyboardInterrupt) else ""
                checkpoint = folder.path / CHECKPOINT
                say(f"{checkpoint} keeps the run after epoch {training.epochs_saved}{advice}.")
            raise
        if folder is not None:
            say(f"Wrote {', '.join(folder.files.present())} to {folder.path}.")
    return training.report(result)


def render(report: dict[str, Any]) -> str:
    caveat = _training_options.CAVEATS[report["data"]["features"]]
    warm_start = report["settings"]["warm_start"]
    rule = report["rule"] if warm_start is None else f"svi for {warm_start:.0%}, then backprop"
    return (
        f"Test accuracy {report['test_accuracy']:.1%}{caveat}, at the "
        f"best validation epoch ({report['best_epoch']}, with {report['val_accuracy']:.1%}).\n"
        f"Rule {rule}, back end {report['backend']}, {report['epochs']} epochs in "
        f"{report['seconds']:.1f} s, last loss {report['loss']:.4f}."
    )
