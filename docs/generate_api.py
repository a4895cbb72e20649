"""Write docs/api.md from the docstrings of the public names: `make api`."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import griffe

import probes
import sae

ROOT = Path(__file__).resolve().parents[1]
# Objects that the exported names return, and the manual's functions that are imported from their own modules.
OTHER_PATHS = [
    "sae.harvest.store.harvest",
    "sae.harvest.store.Store",
    "sae.analysis.features.index.FeatureIndex",
    "sae.analysis.features.feature.Feature",
    "sae.analysis.features.feature.Example",
    "sae.analysis.probe_result.ProbeResult",
    "sae.dashboards.publish.publish",
    "sae.dashboards.tracking.tracked",
    "sae.dashboards.steering.log_sweep",
    "sae.mnist.family.compare",
    "sae.mnist.models.load",
    "sae.mnist.data.Digits",
]
FULLY_PUBLIC_CLASSES = {"SAE", "Scope", "Suite", "TrainConfig", "GaussianNB", "LogisticRegression"}
HEADER = """# API reference

`make api` generates this page from the docstrings. In shapes, `width` counts a dictionary's features, and `d` the
values in an activation.
"""


def load_public_objects() -> dict[str, griffe.Object]:
    """Each public object, by the path that users import it from."""
    loader = griffe.GriffeLoader(search_paths=[ROOT], docstring_parser="google", docstring_options={"warnings": False})
    paths = []
    for package in (sae, probes):
        loader.load(package.__name__)
        paths += [f"{package.__name__}.{name}" for name in package.__all__]
    return {path: loader.modules_collection[path] for path in paths + OTHER_PATHS}


@cache
def find_names_in_manual() -> set[str]:
    pages = [ROOT / "README.md", *(path for path in (ROOT / "docs").glob("*.md") if path.name != "api.md")]
    return {name for path in pages for name in re.findall(r"[.`](\w+)", path.read_text(encoding="utf-8"))}


def get_public_members(value: griffe.Object) -> list[griffe.Object]:
    """A class's documented members. Outside FULLY_PUBLIC_CLASSES, those that the manual does not name are internal."""
    members = value.members.values() if value.is_class else []
    members = [member for member in members if not member.name.startswith("_") and member.docstring]
    if value.name in FULLY_PUBLIC_CLASSES:
        return members
    return [member for member in members if member.name in find_names_in_manual()]


def get_parameters(value: griffe.Object) -> list[griffe.Parameter]:
    return [parameter for parameter in value.parameters if parameter.name not in ("self", "cls")]


def format_signature(name: str, value: griffe.Object) -> str:
    parts = []
    for parameter in get_parameters(value):
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(parameter.kind.value, "")
        if parameter.kind.value == "keyword-only" and not any(part.startswith("*") for part in parts):
            parts.append("*")
        default = "" if stars or parameter.default is None else f"={parameter.default}"
        parts.append(stars + parameter.name + default)
    return f"{name}({', '.join(parts)})"


def join_lines(text: str) -> str:
    return " ".join(text.split())


def format_docstring(value: griffe.Object) -> Iterator[str]:
    for section in value.docstring.parsed if value.docstring else []:
        kind = section.kind.value
        if kind == "text":
            yield section.value
        elif kind in ("parameters", "attributes", "other parameters"):
            yield "\n".join(f"- `{item.name}`: {join_lines(item.description)}" for item in section.value)
        elif kind == "raises":
            yield " ".join(f"**Raises** `{item.annotation}`: {join_lines(item.description)}" for item in section.value)
        elif kind in ("returns", "yields"):
            parts = (f"{item.name}: " * bool(item.name) + join_lines(item.description) for item in section.value)
            yield f"**{kind.title()}:** {' '.join(parts)}"
        else:
            raise ValueError(f"{value.path}: unsupported docstring section {kind!r}")


def format_object(path: str, value: griffe.Object) -> Iterator[str]:
    yield f"## `{path}`"
    if get_parameters(value):
        yield f"`{format_signature(value.name, value)}`"
    yield from format_docstring(value)
    if value.is_class and "__init__" in value.members:
        yield from format_docstring(value.members["__init__"])
    members = get_public_members(value)
    if attributes := [member for member in members if member.is_attribute]:
        yield "\n".join(f"- `{member.name}`: {join_lines(member.docstring.value)}" for member in attributes)
    for method in (member for member in members if member.is_function):
        yield f"### `{value.name}.{method.name}`"
        yield f"`{format_signature(method.name, method)}`"
        yield from format_docstring(method)


def generate_page() -> str:
    blocks = [block for path, value in load_public_objects().items() for block in format_object(path, value)]
    return re.sub(r"\n{3,}", "\n\n", "\n\n".join([HEADER, *blocks])) + "\n"


if __name__ == "__main__":
    (ROOT / "docs" / "api.md").write_text(generate_page(), encoding="utf-8")
