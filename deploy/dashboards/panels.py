"""Builders for the dashboards' two panel types and their recurring PromQL queries."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Final

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.models import common as common_models
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    FieldColorModeId,
    Threshold,
    ThresholdsMode,
)

type Queries = Mapping[str, str]
"""PromQL expressions, keyed by legend."""
type Panel = stat.Panel | timeseries.Panel

_SOURCE: Final = common_models.DataSourceRef(type_val="prometheus", uid="rangeline")
_GRID_WIDTH: Final = 24


def format_rate(counter: str, group_by: str = "") -> str:
    """Return PromQL for the per-second rate of `counter`, summed over all but `group_by`."""
    total = f"sum by ({group_by}) " if group_by else "sum"
    return f"{total}(rate({counter}[$__rate_interval]))"


def format_mean(histogram: str, group_by: str = "") -> str:
    """Return PromQL for the mean of recent observations in `histogram`."""
    total = format_rate(f"{histogram}_sum", group_by)
    return f"{total} / {format_rate(f'{histogram}_count', group_by)}"


def format_quantile(level: float, histogram: str, group_by: str = "", selector: str = "") -> str:
    """Return PromQL for the quantile `level`, from 0 to 1, of `histogram`."""
    buckets = format_rate(f"{histogram}_bucket{selector}", f"{group_by}, le" if group_by else "le")
    return f"histogram_quantile({level}, {buckets})"


def build_dashboard(
    title: str, description: str, rows: Sequence[Sequence[Panel]]
) -> dashboard.Dashboard:
    """Build a dashboard in which the panels of each row have equal widths."""
    dashboard_links = dashboard.DashboardLink("Rangeline").type(DashboardLinkType.DASHBOARDS)
    # The SDK's default placement moves the links from the toolbar into the controls menu.
    dashboard_links.build().placement = None  # type: ignore[assignment]
    builder = (
        dashboard.Dashboard(f"Rangeline: {title}")
        .uid(f"rangeline-{title}")
        .description(description)
        .tags(["rangeline"])
        .link(dashboard_links.tags(["rangeline"]).keep_time(True))
        .time("now-15m", "now")
        .refresh("5s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
    )
    panels = [panel.span(_GRID_WIDTH // len(row)) for row in rows for panel in row]
    for panel_id, panel in enumerate(panels, 1):
        builder.with_panel(panel.id(panel_id))
    return builder


def build_stat_panel(
    title: str, description: str, query: str, unit: str, *, red_threshold: float | None = None
) -> stat.Panel:
    """Build a panel with the latest value of `query`, in red from `red_threshold` upwards."""
    steps = [Threshold(color="text" if red_threshold is None else "green")]
    steps += [] if red_threshold is None else [Threshold(red_threshold, "red")]
    return (
        _add_queries(stat.Panel(), title, description, {title: query}, unit)
        .height(4)
        .color_mode(common_models.BigValueColorMode.VALUE)
        .graph_mode(common_models.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["last"]))
        .thresholds(dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps))
    )


def build_time_series_panel(
    title: str, description: str, queries: Queries, unit: str, *, stacked: bool = False
) -> timeseries.Panel:
    """Build a panel that plots each of `queries` over time."""
    legend = (
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(common_models.LegendDisplayMode.LIST)
    )
    panel = (
        _add_queries(timeseries.Panel(), title, description, queries, unit)
        .height(8)
        .min(0)
        .color_scheme(dashboard.FieldColor().mode(FieldColorModeId.PALETTE_CLASSIC))
        .legend(legend.placement(common_models.LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(common_models.TooltipDisplayMode.MULTI))
    )
    if stacked:
        panel.fill_opacity(40).stacking(
            common.StackingConfig().mode(common_models.StackingMode.NORMAL)
        )
    return panel


def _add_queries[P: (stat.Panel, timeseries.Panel)](
    panel: P, title: str, description: str, queries: Queries, unit: str
) -> P:
    """Set the title, description, unit and Prometheus `queries` of `panel`, and return it."""
    for letter, (legend, query) in zip(ascii_uppercase, queries.items(), strict=False):
        target = prometheus.Dataquery().datasource(_SOURCE).ref_id(letter).expr(query)
        target = target.instant() if isinstance(panel, stat.Panel) else target.range()
        panel.with_target(target.legend_format(legend))
    return panel.title(title).description(description).datasource(_SOURCE).unit(unit).no_value("–")
