"""The checkpoint's format."""

import hashlib
import io
import zipfile
from pathlib import Path
from typing import Any, TypedDict, cast

import torch
from torch import Tensor

from svi_ext.data._graph_data import GraphData

# Raise this when a key goes or changes its meaning, and keep reading the earlier versions.
_FORMAT_VERSION = 1


class Checkpoint(TypedDict):
    """A run after a whole epoch. Epochs are seeded one by one, so it needs no generator state."""

    settings: dict[str, Any]
    data_sha256: str
    class_names: list[str] | None  # of the model's outputs
    model: dict[str, Tensor]  # of the best epoch, as the user gets it
    weights: dict[str, Tensor]  # of the last epoch, for scaled features
    optimizer: dict[int, Any]  # the "state" of its state_dict
    history: list[dict[str, float]]
    seconds: float


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    # In memory, since torch turns a full disk or Ctrl-C inside a write into an obscure error.
    buffer = io.BytesIO()
    torch.save({"format_version": _FORMAT_VERSION, **checkpoint}, buffer)
    return buffer.getvalue()


def read_checkpoint(path: Path) -> Checkpoint:
    content = io.BytesIO(path.read_bytes())
    unreadable = ValueError(f"{path} is damaged, or is not a checkpoint of svi-ext train")
    try:
        with zipfile.ZipFile(content) as archive:
            if archive.testzip():  # torch writes checksums, but doesn't read them.
                raise unreadable
        content.seek(0)
        stored = torch.load(content, map_location="cpu", weights_only=True)
        version = stored.pop("format_version")
    except Exception:  # torch raises a different type for each way in which a file can be wrong.
        raise unreadable from None
    if version != _FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads version "
            f"{_FORMAT_VERSION}; upgrade svi_ext"
        )
    if not stored.keys() >= Checkpoint.__required_keys__:
        raise unreadable
    return cast(Checkpoint, stored)


def fingerprint(data: GraphData) -> str:
    """A digest of all that training reads. It is part of the format: it must not change."""
    digest = hashlib.sha256()
    for tensor in (
        data.x,
        data.edge_index,
        data.y,
        data.train_index,
        data.val_index,
        data.test_index,
    ):
        if tensor is not None and tensor.numel():
            digest.update(str(list(tensor.shape)).encode())
            digest.update(tensor.detach().cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
