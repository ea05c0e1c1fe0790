"""The choice between the SVI direction and the true gradient."""

from typing import TypeVar

from torch import nn

from svi_ext._checks import check_choice

RULES = ("svi", "backprop")
_Model = TypeVar("_Model", bound=nn.Module)


class RuledLayer(nn.Module):
    """A layer that `set_rule` reaches."""

    _rule = "svi"

    @property
    def rule(self) -> str:
        """Either "svi" or "backprop"; change it with `svi_ext.set_rule`."""
        return self._rule


def set_rule(model: _Model, rule: str) -> _Model:
    """Sets the rule of every SVI layer in `model`, which may be a single layer, and returns it.

    "svi" gives parameters the SVI direction; "backprop" gives them the true gradient, on the same
    kernels. A backward pass uses the rule of its forward pass. The rule is not in `state_dict`.
    """
    check_choice("rule", rule, RULES)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    layers = [module for module in model.modules() if isinstance(module, RuledLayer)]
    if not layers:
        raise ValueError(f"this {type(model).__name__} has no SVI layer, so it has no rule to set")
    for layer in layers:
        layer._rule = rule
    return model
