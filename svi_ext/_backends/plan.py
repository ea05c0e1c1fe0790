"""How kernels divide a sparse matrix's rows among their workers. Made once for each graph."""

import torch
from torch import Tensor

# The most entries that one worker sums. A hub left whole would keep a GPU waiting on one warp.
PIECE_ENTRIES = 128
_FEWEST_ORDERED_NODES = 1 << 14  # a smaller graph's features fit in cache in any order


def plan_segments(offsets: Tensor) -> tuple[Tensor, Tensor]:
    """`Csr.segments` and `Csr.hubs`."""
    counts = offsets.diff()
    pieces = ((counts + PIECE_ENTRIES - 1) // PIECE_ENTRIES).clamp_(min=1)  # [rows]
    row = torch.repeat_interleave(pieces)  # [segments]
    piece = torch.arange(len(row), device=row.device) - (pieces.cumsum(0) - pieces)[row]
    first = offsets[row] + piece * PIECE_ENTRIES
    length = (offsets[row + 1] - first).clamp_(max=PIECE_ENTRIES)
    in_hub = pieces[row] > 1
    target = torch.where(in_hub, -in_hub.cumsum(0), row)
    longest_first = torch.argsort(length, descending=True, stable=True)

    hub_rows = (pieces > 1).nonzero().flatten()
    slots = pieces[hub_rows]
    hubs = torch.stack([hub_rows, slots.cumsum(0) - slots, slots], 1)
    return torch.stack([first, length, target], 1)[longest_first], hubs


def plan_order(offsets: Tensor, columns: Tensor) -> Tensor:
    """`Csr.order` for a square matrix: nodes with the same neighbours follow each other."""
    nodes = len(offsets) - 1
    if nodes < _FEWEST_ORDERED_NODES or offsets.device.type != "cpu":
        return columns.new_empty(0)
    try:
        from svi_ext._C import order_by_community
    except Exception:  # then `cpp`, which alone reads the order, can't run either, and says why
        return columns.new_empty(0)
    order = columns.new_empty(nodes)
    order_by_community(nodes, offsets.data_ptr(), columns.data_ptr(), order.data_ptr())
    return order
