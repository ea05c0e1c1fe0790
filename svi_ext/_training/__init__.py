"""One training loop, the tasks that it runs, and ``train`` on top of both."""

from svi_ext._training._train import TrainResult, train

__all__ = ["TrainResult", "train"]
