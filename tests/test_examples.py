import re
import runpy
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]


def test_the_readme_example_fits_its_labels():
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    names = {}
    exec(example, names)
    logits = names["model"](names["x"], names["graph"])
    assert torch.nn.functional.cross_entropy(logits, names["y"]) < 1  # guessing gives 1.39


def test_custom_gcn_learns_under_both_rules(capsys):
    runpy.run_path(ROOT / "examples/custom_gcn.py", run_name="__main__")
    accuracies = dict(re.findall(r"(\w+): held-out accuracy (\S+)", capsys.readouterr().out))
    assert accuracies.keys() == {"svi", "backprop"}
    assert min(map(float, accuracies.values())) > 0.85
