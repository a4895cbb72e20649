"""The one exception for input that cannot be used."""

import math


class InputError(ValueError):
    """Its message is one line that names the cause; the command line prints it without a traceback."""


def require_positive(**values: float | None) -> None:
    """Refuse any of the named settings that is given but is not a finite number above 0."""
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name.replace('_', '-')} must be above 0, got {value}")
