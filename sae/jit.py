"""numba's compiler, with a disk cache that an upgrade invalidates, and threads that coexist with torch's."""

import inspect
import sys
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba

from sae.fingerprint import compute_fingerprint
from sae.side_effects import is_forked_child, prepare_for_fork

_PARALLEL_LOCK = threading.Lock()  # numba's workqueue layer aborts on concurrent calls


def compile_function(parallel: bool = False, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`njit`. A parallel function runs on as many threads as torch does, and can be called only from Python."""

    def decorate_function(function: Callable[..., Any]) -> Any:
        serial_function = _compile_with_cache(function, "serial", options)
        if not parallel:
            return serial_function
        parallel_function = _compile_with_cache(function, "parallel", options | {"parallel": True})

        def run_function(*args: Any) -> Any:
            # numba terminates a forked child that enters OpenMP.
            return serial_function(*args) if is_forked_child() else _run_on_torch_thread_count(parallel_function, args)

        return run_function

    return decorate_function


def _compile_with_cache(function: Callable[..., Any], variant: str, options: dict[str, Any]) -> Any:
    """The cache key covers the whole package: numba inlines imported code, but checks only the function's own file."""
    copy = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    # The qualified name is part of the cache's file names.
    copy.__qualname__ += f"_{variant}_{_hash_source_files(Path(inspect.getfile(function)).parent)}"
    try:
        return numba.njit(cache=True, **options)(copy)
    except RuntimeError:  # no writable cache directory
        return numba.njit(**options)(copy)


@cache
def _hash_source_files(directory: Path) -> str:
    return compute_fingerprint((path.read_bytes() for path in sorted(directory.glob("*.py"))), length=8)


def _run_on_torch_thread_count(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    import torch

    with _PARALLEL_LOCK:
        _start_threads()
        previous_count = numba.get_num_threads()
        numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))
        try:
            return function(*args)
        finally:
            numba.set_num_threads(previous_count)


@cache
def _start_threads() -> None:
    import torch

    prepare_for_fork()
    torch_thread_count = torch.get_num_threads()
    configured_layer = numba.config.THREADING_LAYER
    # On Linux numba shares torch's OpenMP runtime. Elsewhere it would load a second one, which can crash.
    if sys.platform != "linux" and configured_layer == "default":
        numba.config.THREADING_LAYER = "workqueue"
    try:
        numba.get_num_threads()  # starts the threads, which resets the shared runtime's thread count
    finally:
        numba.config.THREADING_LAYER = configured_layer
    if torch.get_num_threads() != torch_thread_count:
        torch.set_num_threads(torch_thread_count)
