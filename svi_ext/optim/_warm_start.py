from collections.abc import Mapping
from typing import Any

from torch import nn

from svi_ext._checks import check_count
from svi_ext.nn._rule import set_rule

_FORMAT_VERSION = 1


class WarmStart:
    """Trains `model` by SVI for the first `svi_steps` steps, and by backprop from then on.

    Call `step()` after each `optimizer.step()`, as for a learning-rate scheduler. The rule is set
    on construction, on loading a state and at the switch; in between, `set_rule` may override it
    layer by layer.

    Args:
        model: a model with SVI layers, or the part of one that should follow this schedule.
        svi_steps: how many steps use SVI; 0 means backprop from the start.
    """

    def __init__(self, model: nn.Module, *, svi_steps: int) -> None:
        self._model = model
        self._resume(svi_steps, 0)

    @property
    def rule(self) -> str:
        """The rule of the next step: "svi" or "backprop"."""
        return "svi" if self._steps < self._svi_steps else "backprop"

    def step(self) -> None:
        """Counts one optimizer step."""
        self._steps += 1
        if self._steps == self._svi_steps:
            set_rule(self._model, self.rule)

    def state_dict(self) -> dict[str, int]:
        return {
            "format_version": _FORMAT_VERSION,
            "svi_steps": self._svi_steps,
            "steps": self._steps,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores the schedule, its length included, and sets the model's rule to match."""
        version = state_dict.get("format_version")
        if version != _FORMAT_VERSION or state_dict.keys() != self.state_dict().keys():
            raise ValueError(
                f"expected a WarmStart state of format_version {_FORMAT_VERSION}; got "
                f"format_version {version!r} and the keys {list(state_dict)}"
            )
        self._resume(state_dict["svi_steps"], state_dict["steps"])

    def _resume(self, svi_steps: int, steps: int) -> None:
        self._svi_steps, self._steps = (
            check_count("svi_steps", svi_steps, 0),
            check_count("steps", steps, 0),
        )
        set_rule(self._model, self.rule)
