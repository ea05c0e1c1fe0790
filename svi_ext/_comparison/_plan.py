"""Which runs a comparison makes, and how it scores them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product
from numbers import Real
from typing import Any

from svi_ext._checks import check_count
from svi_ext._training._recipe import Recipe
from svi_ext._training._settings import Settings

BASELINE = "backprop"
SEEDS, WARM_START = 5, 0.1
RATE_FACTORS = (0.1, 0.3, 1, 3, 10)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`recipe` holds the shared rate, the first seed and the warm start. See ``compare``."""

    recipe: Recipe
    seeds: int
    rates: tuple[float, ...]
    metric: str = "accuracy"
    minimize: bool = False
    target: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "seeds", check_count("seeds", self.seeds, 1))
        for rate in self.rates:
            replace(self.recipe, lr=rate)  # Refuses it now, and not after the runs before it.
        if self.target is not None:
            if not (isinstance(self.target, Real) and math.isfinite(self.target)):
                raise ValueError(f"target must be a finite number; got {self.target!r}")
            if isinstance(self.recipe, Settings) and not 0 <= float(self.target) <= 1:
                raise ValueError(f"target is an accuracy from 0 to 1; got {self.target!r}")
            object.__setattr__(self, "target", float(self.target))

    @property
    def methods(self) -> dict[str, Recipe]:
        plain = replace(self.recipe, warm_start=None)
        methods = {"svi": plain, BASELINE: replace(plain, rule=BASELINE)}
        return methods | ({"warm_start": self.recipe} if self.recipe.warm_start else {})

    @property
    def num_runs(self) -> int:
        return self.seeds * len(self.rates) * len(self.methods)

    @property
    def val(self) -> str:
        return f"val_{self.metric}"

    @property
    def test(self) -> str:
        return f"test_{self.metric}"

    def merit(self, value: float) -> float:
        """Higher is better."""
        return -value if self.minimize else value

    def runs(self) -> Iterator[tuple[str, Recipe]]:
        """The methods take turns, so that a machine's drift reaches the seconds of all alike."""
        seeds = range(self.recipe.seed, self.recipe.seed + self.seeds)
        for seed, lr, (method, recipe) in product(seeds, self.rates, self.methods.items()):
            yield method, replace(recipe, seed=seed, lr=lr)

    def settings(self) -> dict[str, Any]:
        name = self.recipe.optimizer if isinstance(self.recipe.optimizer, str) else "custom"
        recipe = asdict(replace(self.recipe, optimizer="sgd")) | {"optimizer": name}
        unused = ("rule", "momentum", "weight_decay") if name == "custom" else ("rule",)
        own = {k: v for k, v in vars(self).items() if k != "recipe"} | {"rates": list(self.rates)}
        return {k: v for k, v in recipe.items() if k not in unused} | own


def grid_of_rates(lr: float, rates: Iterable[float] | None) -> tuple[float, ...]:
    """Ascending, and with `lr` in it: the shared rate's runs take part in the search."""
    if rates is None:
        rates = [float(f"{lr * factor:.6g}") for factor in RATE_FACTORS if factor != 1]
    if isinstance(rates, str) or not isinstance(rates, Iterable):
        raise TypeError(f"rates must be a list of numbers; got {rates!r}")
    grid: list[Any] = [lr, *rates]
    for rate in grid:
        if not (isinstance(rate, Real) and 0 < float(rate) < math.inf):
            raise ValueError(f"lr and rates must be positive numbers; got {rate!r}")
    # Rates that differ by rounding alone are one rate.
    return tuple(sorted({lr if math.isclose(rate, lr) else float(rate) for rate in grid}))
