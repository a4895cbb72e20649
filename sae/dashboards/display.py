"""The renderer behind `sae.display.Displayable`: one function per medium, dispatched on the result's type."""

from importlib import import_module
from typing import Any

from rich.console import Console

# The module that renders each type. Each is imported on first use, so that showing a feature does not load torch.
_RENDERER_MODULES = {
    "Example": "features",
    "Feature": "features",
    "FeatureList": "features",
    "Inspection": "features",
    "Sweep": "steering",
    "ProbeResult": "probing",
}
TEXT_WIDTH = 120


def render_terminal(result: Any) -> Any:
    """A rich renderable."""
    return _import_renderer(result).render_terminal(result)


def render_text(result: Any) -> str:
    """What `render_terminal` shows, without colour."""
    console = Console(width=TEXT_WIDTH, color_system=None, force_jupyter=False)
    with console.capture() as capture:
        console.print(render_terminal(result))
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def render_html(result: Any) -> str | None:
    """HTML for a notebook, or None where the notebook should show the text."""
    render = getattr(_import_renderer(result), "render_html", None)
    return render(result) if render else None


def render_figure(result: Any) -> Any:
    """A matplotlib figure."""
    return _import_renderer(result).render_figure(result)


def _import_renderer(result: Any) -> Any:
    name = next(kind.__name__ for kind in type(result).__mro__ if kind.__name__ in _RENDERER_MODULES)
    return import_module(f"sae.dashboards.{_RENDERER_MODULES[name]}")
