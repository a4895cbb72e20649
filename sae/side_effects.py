"""Isolation from the host program's torch settings, and survival of its forks."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

_is_forked_child = False


@contextmanager
def use_default_tensor_settings() -> Iterator[None]:
    """Ignore the caller's default dtype, default device and autocast. Also usable as a decorator, with ()."""
    import torch

    prepare_for_fork()
    with ExitStack() as stack:
        if torch.get_default_dtype() != torch.float32:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


@cache
def prepare_for_fork() -> None:
    """Call before starting OpenMP threads: a forked child inherits none of them, and would wait for them forever."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_disable_threads)


def is_forked_child() -> bool:
    """Whether this process was forked after OpenMP's threads may have started."""
    return _is_forked_child


def _disable_threads() -> None:
    import torch

    global _is_forked_child
    _is_forked_child = True
    torch.set_num_threads(1)
