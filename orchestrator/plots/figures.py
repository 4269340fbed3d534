"""The style, layout and rendering that all plots share, and the plot of a table.

Margins are set explicitly, because Matplotlib's layout engines triple the rendering time.
"""

import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator
from PIL import Image

ImageOverlay = tuple[Image.Image, tuple[int, int]]  # An image, and its top-left pixel position.
BLUE, ORANGE, RED, GRAY, TEXT_COLOR = "#2b6cb0", "#dd6b20", "#c53030", "#a0aec0", "#1a202c"
_FALLBACK_FONTS = ("Noto Sans CJK JP", "Hiragino Sans", "Arial Unicode MS")
_RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,  # A class name such as $5-$10 is not a formula.
    "text.color": TEXT_COLOR,
    "figure.dpi": 110,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GRAY,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.titley": 1.01,
    "axes.axisbelow": True,
    "grid.color": "#e8ecf1",
    "legend.frameon": False,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}
_CHARACTER_WIDTH_INCHES, _ROW_HEIGHT_INCHES, _COLUMN_GAP_INCHES = 0.085, 0.27, 0.25
_TOP_MARGIN_INCHES = 0.8
_MAX_CELL_LENGTH = 24


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Apply this project's Matplotlib style, and restore the caller's rcParams on exit."""
    installed_fonts = {font.name for font in fontManager.ttflist}
    fonts = ["DejaVu Sans", *(name for name in _FALLBACK_FONTS if name in installed_fonts)]
    with matplotlib.rc_context(), warnings.catch_warnings(action="ignore"):
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_RC_PARAMS | {"font.family": fonts})
        yield


def create_figure(title: str, width: float, height: float) -> Figure:
    """Create a figure of `width` x `height` inches, with `title` at the top left."""
    figure = Figure((width, height))
    text = truncate_text(title, int(11 * width))
    figure.text(0.15 / width, 1 - 0.15 / height, text, size=12, va="top")
    return figure


def add_axes(figure: Figure, left: float, bottom: float, right: float) -> Axes:
    """Add axes to `figure`, with the given margins in inches."""
    width, height = figure.get_size_inches()
    size = 1 - (left + right) / width, 1 - (bottom + _TOP_MARGIN_INCHES) / height
    return figure.add_axes((left / width, bottom / height, *size))


def render_png(figure: Figure, overlays: Iterable[ImageOverlay] = ()) -> bytes:
    """Render `figure`, and paste `overlays` with Pillow, which is much faster than Matplotlib."""
    pixels, size = FigureCanvasAgg(figure).print_to_buffer()  # type: ignore[no-untyped-call]
    image = Image.frombuffer("RGBA", size, pixels).convert("RGB")
    for overlay, position in overlays:
        image.paste(overlay, position)
    buffer = io.BytesIO()
    image.save(buffer, "png", compress_level=1)
    return buffer.getvalue()


def truncate_text(text: str, max_length: int) -> str:
    """Fit `text` on one line of `max_length`. Elide the middle, as names often differ at an end."""
    text = "".join(character if character.isprintable() else "?" for character in text)
    if len(text) <= max_length:
        return text
    head_length = max_length // 2
    return f"{text[:head_length]}…{text[1 - max_length + head_length :]}"


def format_metric_axis(axis: Axis, metric: str, max_value: float) -> None:
    """Set the ticks and grid of `axis`. Show percentages for an accuracy with `max_value` <= 1."""
    is_fraction = metric.endswith("acc") and max_value <= 1
    axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(
        FuncFormatter(lambda value, _: f"{100 * value:g}%" if is_fraction else f"{value:g}")
    )
    axis.grid(True)


def plot_table(title: str, headers: Sequence[str], rows: Sequence[Sequence[str]]) -> bytes:
    """Render `headers` and `rows` as a PNG image."""
    columns = [
        [truncate_text(cell, _MAX_CELL_LENGTH) for cell in column]
        for column in zip(headers, *rows, strict=True)
    ]
    column_widths = [
        _CHARACTER_WIDTH_INCHES * max(map(len, column)) + _COLUMN_GAP_INCHES for column in columns
    ]
    width = max(sum(column_widths) + 0.2, 0.1 * len(title))
    height = 1.05 + _ROW_HEIGHT_INCHES * len(rows)
    figure, left = create_figure(title, width, height), 0.15
    inches = figure.dpi_scale_trans
    for (header, *cells), column_width in zip(columns, column_widths, strict=True):
        figure.text(left, height - 0.72, header, weight="bold", size=9.5, transform=inches)
        # One text artist per column renders several times faster than one per cell.
        figure.text(
            left, height - 0.86, "\n".join(cells), va="top", linespacing=1.85, transform=inches
        )
        left += column_width
    header_rule = Line2D([0.15, width - 0.15], [height - 0.82] * 2, color=GRAY, transform=inches)
    figure.add_artist(header_rule)
    return render_png(figure)
