"""The colours and Matplotlib style of all charts."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final

from matplotlib import style
from matplotlib.figure import Figure

from rangeline.shared.errors import InvalidInputError
from rangeline.shared.files import replace_atomically

TEXT_COLOUR: Final = "#16222e"
SECONDARY_TEXT_COLOUR: Final = "#5f6e7c"
BLUE: Final = "#1668a8"
ORANGE: Final = "#d9682b"
GREEN: Final = "#2a9273"
_GRID_COLOUR: Final = "#e4e9ee"


@contextmanager
def apply_chart_style() -> Iterator[None]:
    """Apply the chart style to figures drawn and saved in the block, ignoring any matplotlibrc."""
    rc_params = {
        "axes.axisbelow": True,
        "axes.edgecolor": _GRID_COLOUR,
        "axes.grid": True,
        "axes.labelcolor": SECONDARY_TEXT_COLOUR,
        "axes.spines.right": False,
        "axes.spines.top": False,
        "axes.titlelocation": "left",
        "axes.titlesize": 10,
        "figure.constrained_layout.use": True,
        "font.size": 9,
        "grid.color": _GRID_COLOUR,
        "legend.frameon": False,
        "savefig.dpi": 130,
        "svg.hashsalt": "rangeline",
        "text.color": TEXT_COLOUR,
        "text.parse_math": False,  # labels contain user-supplied names, which may include `$`
        "xtick.color": _GRID_COLOUR,
        "xtick.labelcolor": SECONDARY_TEXT_COLOUR,
        "ytick.color": _GRID_COLOUR,
        "ytick.labelcolor": SECONDARY_TEXT_COLOUR,
    }
    with style.context(["default", rc_params]):
        yield


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` atomically. The suffix of `path` selects the format, by default PNG."""
    try:
        with replace_atomically(path) as temporary_path:
            figure.savefig(temporary_path, format=path.suffix[1:] or "png")
    except ValueError as error:  # an unsupported suffix
        raise InvalidInputError(f"{path} cannot be written: {error}") from None
