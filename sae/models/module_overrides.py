"""Temporary changes to a model's modules. Each is undone when its block ends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def override_forward(module: nn.Module, forward: Callable) -> Iterator[None]:
    """Run `forward` instead of the module's own. The module's hooks still run."""
    attributes = vars(module)
    previous_forward = attributes.get("forward")
    attributes["forward"] = forward
    try:
        yield
    finally:
        del attributes["forward"]
        if previous_forward is not None:
            attributes["forward"] = previous_forward


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put every module in evaluation mode, and afterwards restore the mode of each."""
    training_modules = [module for module in model.modules() if module.training]
    for module in training_modules:
        module.training = False
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True
