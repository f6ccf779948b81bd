"""`rangeline top`."""

import itertools
import os
import time
from contextlib import suppress
from typing import Annotated, Final

import msgspec
from typer import Option

from rangeline.services.cli.options import JsonOption
from rangeline.services.cli.output.console import get_console, print_json, print_notice
from rangeline.shared.settings import Settings

_WINDOW_S: Final = 6
_SNAPSHOT_DELAY_S: Final = 2


def show_overview(
    prometheus: Annotated[
        str | None,
        Option(metavar="URL", help="Read the metrics of all replicas from this Prometheus server."),
    ] = None,
    once: Annotated[
        bool, Option("--once", help="Measure for a few seconds, print one snapshot and exit.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Monitor throughput, latency and tracks until Ctrl-C.

    Warnings name the likely cause of an outage or of high latency.
    """
    import logging

    from rich.live import Live

    from rangeline import Client
    from rangeline.services.cli.top.diagnosis import list_warnings
    from rangeline.services.cli.top.metric_window import MetricWindow, iterate_windows
    from rangeline.services.cli.top.overview import Overview, build_overview
    from rangeline.services.cli.top.scrapes import iterate_scrapes
    from rangeline.services.cli.top.screen import render_screen
    from rangeline.services.cli.top.tracks import RecentTracks
    from rangeline.services.runtime.auth import is_loopback

    settings, console = Settings.from_environment(), get_console()
    logging.getLogger("rangeline").setLevel(logging.ERROR)  # the screen already reports outages
    with Client(timeout_s=2) as client, suppress(KeyboardInterrupt):
        tracks = RecentTracks(client, _WINDOW_S)

        def summarize_window(window: MetricWindow) -> Overview:
            load = os.getloadavg()[0] / (os.cpu_count() or 1)
            return build_overview(
                window, tracks.list_latest_results(), load if is_loopback(settings.host) else None
            )

        windows = iterate_windows(iterate_scrapes(settings, prometheus), _WINDOW_S)
        first_window = next(windows)  # raises before the screen opens if there are no metrics
        if console.is_terminal and not (once or as_json):
            with Live(console=console, screen=True, auto_refresh=False) as live:
                for overview in map(summarize_window, itertools.chain([first_window], windows)):
                    screen = render_screen(overview, console.height, tracks.watch_error)
                    live.update(screen, refresh=True)
        windows = (window for window in windows if window.has_new_samples)
        if once or not as_json:
            if prometheus and not as_json:
                print_notice("Waiting for Prometheus's next scrape.")
            time.sleep(_SNAPSHOT_DELAY_S)
            windows = itertools.islice(windows, 1)
        for overview in map(summarize_window, windows):
            if as_json:
                warnings = list_warnings(overview)
                print_json(msgspec.structs.asdict(overview) | {"diagnosis": warnings})
            else:
                console.print(render_screen(overview, console.height, tracks.watch_error))
