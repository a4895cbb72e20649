"""Conversion of a setting's value to its annotated type."""

import reprlib
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

from sae.errors import InputError

if TYPE_CHECKING:
    from pydantic import TypeAdapter

TYPE_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number", str: "a name or a path"}


def convert_setting(value: Any, annotation: Any, label: str) -> Any:
    """`value` as the type `annotation`, or an `InputError` that names the setting by `label`."""
    if type(None) in get_args(annotation):
        if value is None:
            return None
        annotation = get_args(annotation)[0]
    # Values are parsed from their text, so "1e6", 1e6 and numpy's 1000000 are the same integer, and True is none.
    raw_value = value if annotation is str else str(value).strip().lower()
    try:
        return _create_adapter(annotation).validate_python(raw_value)
    except ValueError:
        is_choice = get_origin(annotation) is Literal
        expected = f"one of {', '.join(get_args(annotation))}" if is_choice else TYPE_DESCRIPTIONS[annotation]
        raise InputError(f"{label} must be {expected}, got {reprlib.repr(value)}") from None


def format_device(device: Any) -> Any:
    """The name of a `torch.device` or of a GPU index, as torch interprets it. Other values are unchanged."""
    if type(device) is int:
        return f"cuda:{device}"
    return str(device) if type(device).__name__ == "device" else device  # by name, so that torch is not imported


@cache
def _create_adapter(annotation: Any) -> "TypeAdapter":
    from pydantic import AfterValidator, BeforeValidator, StrictInt, StrictStr, TypeAdapter

    schemas: dict[type, Any] = {
        int: Annotated[int, BeforeValidator(float)],
        str: Annotated[StrictStr | Path | StrictInt, AfterValidator(str)],
    }
    return TypeAdapter(schemas.get(annotation, annotation))
