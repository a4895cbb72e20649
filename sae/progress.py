"""Messages and progress bars. They go to stderr, from the first rank only, so stdout holds nothing but results."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

console = Console(stderr=True, markup=False, highlight=False, emoji=False, quiet=os.environ.get("RANK", "0") != "0")


def log_message(message: str) -> None:
    console.print(message, soft_wrap=True)


@contextmanager
def show_progress(label: str, total: float | None, completed: float = 0) -> Iterator[Callable[..., None]]:
    """Yield `update_progress(completed, detail="")`. A log file gets a line every 30 seconds."""
    columns = [
        TextColumn(label, markup=False),
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TextColumn("{task.description}", markup=False),
        TimeRemainingColumn(elapsed_when_finished=True),
    ]
    with Progress(*columns, console=console, speed_estimate_period=120, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total, completed=int(completed))
        last_print_time = bar.get_time()

        def update_progress(completed: float, detail: str = "") -> None:
            nonlocal last_print_time
            bar.update(task, completed=completed, description=detail)
            if not console.is_terminal and bar.get_time() - last_print_time > 30:
                last_print_time = bar.get_time()
                console.print(bar.get_renderable())

        yield update_progress
