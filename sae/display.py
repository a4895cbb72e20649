"""The base class of results that print, render in a notebook or plot. `sae.dashboards` implements the rendering."""

from collections.abc import Callable
from typing import Any, ClassVar


class Displayable:
    """Delegates to the renderer that `sae/__init__.py` installs, so that no result imports the layer above it."""

    load_renderer: ClassVar[Callable[[], Any]]
    """Returns the module with `render_terminal`, `render_text`, `render_html` and `render_figure`."""

    def __str__(self) -> str:
        return Displayable.load_renderer().render_text(self)

    def __rich__(self) -> Any:
        return Displayable.load_renderer().render_terminal(self)

    def _repr_html_(self) -> str | None:
        return Displayable.load_renderer().render_html(self)

    def _render_figure(self) -> Any:
        return Displayable.load_renderer().render_figure(self)
