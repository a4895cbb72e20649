"""Deferral of SIGINT and SIGTERM while the training state is partly updated."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """A signal that arrives inside the block is delivered at its end."""
    # Python runs signal handlers only in the main thread.
    is_main_thread = threading.current_thread() is threading.main_thread()
    received_signals: list[int] = []
    previous_handlers = {
        signal_number: signal.signal(signal_number, lambda number, frame: received_signals.append(number))
        for signal_number in ((signal.SIGINT, signal.SIGTERM) if is_main_thread else ())
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
    if received_signals:
        signal.raise_signal(received_signals[0])
