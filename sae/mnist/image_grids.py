"""Figures that tile images: grey [n, height, width] or RGB [n, height, width, 3], in [0, 1]."""

from collections.abc import Mapping, Sequence

from einops import rearrange
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

TILE_INCHES = 0.42
ROW_INCHES = 1.05 * TILE_INCHES
LABEL_INCHES = 1.3
TITLE_INCHES = 0.25


def plot_image_rows(rows: Sequence[tuple[str, Tensor]], column_titles: Sequence[str] = ()) -> Figure:
    """One row of tiles per `(label, images)`, from top to bottom."""
    width = LABEL_INCHES + TILE_INCHES * len(rows[0][1])
    height = ROW_INCHES * len(rows) + (TITLE_INCHES if column_titles else 0)
    left = LABEL_INCHES / width
    figure = Figure(figsize=(width, height))
    for index, (label, images) in enumerate(reversed(rows)):
        axes = figure.add_axes((left, ROW_INCHES * index / height, 1 - left, TILE_INCHES / height))
        _draw_tiles(axes, images, 1)
        axes.set_ylabel(label, rotation=0, ha="right", va="center")
    for index, title in enumerate(column_titles):
        figure.axes[-1].text(index + 0.5, 1.1, title, ha="center", fontsize=8)
    return figure


def plot_image_grids(panels: Mapping[str, Tensor], row_count: int, panel_inches: float) -> Figure:
    """One titled square grid per panel, from left to right."""
    figure = Figure(figsize=(panel_inches * len(panels), panel_inches + TITLE_INCHES), layout="constrained")
    for axes, (title, images) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        _draw_tiles(axes, images, row_count)
        axes.set_title(title)
    return figure


def _draw_tiles(axes: Axes, images: Tensor, row_count: int) -> None:
    tiles = rearrange(images.cpu().clamp(0, 1), "(row column) h w ... -> (row h) (column w) ...", row=row_count)
    axes.imshow(tiles.numpy(), cmap="gray", vmin=0, vmax=1, extent=(0, len(images) // row_count, 0, row_count))
    axes.set(xticks=[], yticks=[], frame_on=False)
