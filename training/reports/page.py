"""Utilities shared by the reports: autoescaped templates, and figures encoded as data URLs."""

import base64
import io

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def load_template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rangeline.training.reports", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": _format_percent,
        "commas": "{:,}".format,
        "si_prefix": _format_with_si_prefix,
        "significant": format_significant,
    }
    return environment.get_template(name)


def format_significant(value: object) -> str:
    """Format a float with three significant digits, and any other `value` with `str`."""
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _format_percent(fraction: float, decimals: int = 1) -> str:
    """Format `fraction` as a percentage, never rounding up to 100%, which would hide an error."""
    return f"{fraction if fraction == 1 else min(fraction, 1 - 0.01 / 10**decimals):.{decimals}%}"


def _format_with_si_prefix(count: int) -> str:
    """Format `count` with three significant digits and a K, M or G suffix, such as `2.56M`."""
    for scale, suffix in (10**9, "G"), (10**6, "M"), (10**3, "K"):
        if count >= 0.9995 * scale:
            return f"{count / scale:.3g}{suffix}"
    return str(count)


def create_figure(width_in: float, height_in: float) -> tuple[Figure, Axes]:
    figure = Figure((width_in, height_in))
    return figure, figure.add_subplot()


def encode_fraction_chart(figure: Figure) -> str:
    """Return the SVG data URL of a chart of fractions, after removing y ticks outside [0, 1]."""
    for axes in figure.axes:
        low, high = axes.get_ylim()
        axes.set_yticks([tick for tick in axes.get_yticks() if max(low, 0) <= tick <= 1 + 1e-9])
        axes.set_ylim(low, min(high, 1 + 0.06 * (1 - low)))
    return encode_figure(figure)


def encode_figure(
    figure: Figure, image_format: str = "svg", media_type: str = "image/svg+xml"
) -> str:
    """Render `figure` and return it as a data URL."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=image_format, dpi=180)
    return encode_data_url(buffer.getvalue(), media_type)


def encode_data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
