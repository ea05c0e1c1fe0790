"""Selection as a constant of a compiled graph. Apart, since the decorator imports the compiler."""

import torch

from svi_ext._backends import _select

select = torch.compiler.assume_constant_result(_select)
