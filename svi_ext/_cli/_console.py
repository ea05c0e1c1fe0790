"""Everything but the result goes to standard error, so that the result can be piped."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def say(message: str) -> None:
    """Print one line, whatever line breaks the message has."""
    print(" ".join(message.splitlines()), file=sys.stderr)


@contextmanager
def epoch_progress(epochs: int) -> Iterator[Callable[[dict[str, float]], None]]:
    """Show a progress bar, and yield the function that advances it by one epoch."""
    from tqdm import tqdm

    # A log file keeps every redraw, so it gets few.
    interval = 0.1 if sys.stderr.isatty() else 5.0
    with tqdm(total=epochs, unit="epoch", file=sys.stderr, mininterval=interval) as bar:

        def advance(record: dict[str, float]) -> None:
            figures = f"loss {record['loss']:.4f}, val {record['val_accuracy']:.1%}"
            bar.set_postfix_str(figures, refresh=False)
            bar.update()

        yield advance
