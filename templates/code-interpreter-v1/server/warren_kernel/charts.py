"""Reads the data back out of a Matplotlib figure, in the shape of E2B's `chart`."""

import re
from typing import Any

import pandas
from matplotlib import dates
from matplotlib.category import UnitData
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.patches import PathPatch, Wedge
from matplotlib.ticker import ScalarFormatter

Chart = dict[str, Any]

DATE_FORMATTERS = (dates.AutoDateFormatter, dates.ConciseDateFormatter, dates.DateFormatter)
# The `s` of "Time (s)" or "Time [s]".
UNIT = re.compile(r"\s\((.*?)\)|\[(.*?)\]")


def describe_figure(figure: Any) -> Chart | None:
    if not any(axes.has_data() for axes in figure.axes):
        return None
    charts = [describe_axes(axes) for axes in figure.axes]
    if len(charts) == 1:
        return charts[0]
    title = figure._suptitle.get_text() if figure._suptitle else None
    return {"type": "superchart", "title": title, "elements": charts}


def describe_axes(axes: Any) -> Chart:
    chart = {"title": axes.get_title() or None, **labelled("x", axes), **labelled("y", axes)}
    for kind, find in KINDS.items():
        if elements := find(axes):
            if kind in ("line", "scatter"):
                chart |= scaled("x", axes.xaxis) | scaled("y", axes.yaxis)
            return {**chart, "type": kind, "elements": elements}
    return {**chart, "type": "unknown", "elements": []}


def labelled(name: str, axes: Any) -> Chart:
    label = getattr(axes, f"{name}axis").get_label_text()
    unit = UNIT.search(label)
    return {f"{name}_label": label or None, f"{name}_unit": unit and (unit[1] or unit[2])}


def scaled(name: str, axis: Any) -> Chart:
    return {
        f"{name}_scale": scale_of(axis),
        f"{name}_ticks": [value_on(axis, tick) for tick in axis.get_majorticklocs()],
        f"{name}_tick_labels": [label.get_text() for label in axis.get_majorticklabels()],
    }


def scale_of(axis: Any) -> str:
    formatter = axis.get_major_formatter()
    if isinstance(formatter, DATE_FORMATTERS) or period_of(axis):
        return "datetime"
    return "categorical" if isinstance(axis.get_units(), UnitData) else str(axis.get_scale())


def period_of(axis: Any) -> Any:
    """pandas draws a regular time series against a count of its periods."""
    return getattr(axis.get_major_formatter(), "freq", None)


def value_on(axis: Any, position: float) -> float | str:
    if period := period_of(axis):
        return str(pandas.Period(ordinal=int(position), freq=period).start_time.isoformat())
    if scale_of(axis) == "datetime":
        return str(dates.num2date(position).replace(tzinfo=None).isoformat())
    return float(position)


def point_on(axis: Any, position: float) -> float | str:
    """Unlike a tick, a point in a category has that category's name."""
    return (
        tick_label(axis, position) if scale_of(axis) == "categorical" else value_on(axis, position)
    )


def tick_label(axis: Any, position: float) -> str:
    """Of the nearest tick, if that is a name. Grouped bars stand beside theirs."""
    ticks = list(zip(axis.get_majorticklocs(), axis.get_majorticklabels(), strict=False))
    if not ticks or isinstance(axis.get_major_formatter(), ScalarFormatter):
        return f"{position:g}"
    if scale_of(axis) == "datetime":
        return str(value_on(axis, position))
    return str(min(ticks, key=lambda tick: abs(tick[0] - position))[1].get_text())


def name_of(artist: Any, otherwise: str) -> str:
    label = artist.get_label()
    return otherwise if not label or label.startswith("_") else str(label)


def series(axes: Any, label: str, points: Any) -> Chart:
    x, y = axes.xaxis, axes.yaxis
    return {"label": label, "points": [(point_on(x, a), point_on(y, b)) for a, b in points]}


def slices(axes: Any) -> list[Chart]:
    return [
        {"label": it.get_label(), "angle": round(abs(it.theta2 - it.theta1), 4), "radius": it.r}
        for it in axes.patches
        if isinstance(it, Wedge)
    ]


def bars(axes: Any) -> list[Chart]:
    groups = [it for it in axes.containers if isinstance(it, BarContainer)]
    found = []
    for number, group in enumerate(groups):
        lies = group.orientation == "horizontal"
        for bar in group:
            axis, start, width, value = (
                (axes.yaxis, bar.get_y(), bar.get_height(), bar.get_width())
                if lies
                else (axes.xaxis, bar.get_x(), bar.get_width(), bar.get_height())
            )
            label, name = tick_label(axis, start + width / 2), name_of(group, f"Group {number}")
            found.append({"label": label, "group": name, "value": float(value)})
    return found


def boxes(axes: Any) -> list[Chart]:
    """Matplotlib keeps no record of a box plot, only the outlines and the lines around them."""
    strokes = [line.get_xydata() for line in axes.lines]
    outlines = [it.get_path().vertices[:5] for it in axes.patches if isinstance(it, PathPatch)]
    found = []
    for outline in filter(is_rectangle, outlines + strokes):
        # A box is drawn across its own width first.
        across = 0 if outline[0][1] == outline[1][1] else 1
        along, left, right = 1 - across, outline[:, across].min(), outline[:, across].max()
        near = [
            (line.get_linestyle(), points[:, across], points[:, along])
            for line, points in zip(axes.lines, strokes, strict=True)
            if len(points) and ((left <= points[:, across]) & (points[:, across] <= right)).all()
        ]
        lines = [(at, values) for style, at, values in near if style != "None" and len(at) == 2]
        whiskers = [value for at, values in lines if at[0] == at[1] for value in values]
        medians = [values[0] for at, values in lines if (at.min(), at.max()) == (left, right)]
        if not whiskers or not medians:
            return []
        outliers = [float(it) for style, _, values in near if style == "None" for it in values]
        found.append(
            {
                "label": tick_label((axes.xaxis, axes.yaxis)[across], (left + right) / 2),
                "min": float(min(whiskers)),
                "first_quartile": float(outline[:, along].min()),
                "median": float(medians[0]),
                "third_quartile": float(outline[:, along].max()),
                "max": float(max(whiskers)),
                "outliers": outliers,
            }
        )
    return found


def is_rectangle(points: Any) -> bool:
    is_closed = len(points) == 5 and (points[0] == points[-1]).all()
    return bool(is_closed and all(len(set(points[:, side])) <= 2 for side in (0, 1)))


def dots(axes: Any) -> list[Chart]:
    clouds = [it for it in axes.collections if isinstance(it, PathCollection)]
    return [
        series(axes, name_of(it, f"Dataset {number}"), it.get_offsets())
        for number, it in enumerate(clouds)
    ]


def lines(axes: Any) -> list[Chart]:
    # Guides such as `axhline` are placed on the page, and not among the data.
    drawn = [
        it for it in axes.lines if it.get_transform() == axes.transData and len(it.get_xydata())
    ]
    return [
        series(axes, name_of(it, f"Line {number}"), it.get_xydata())
        for number, it in enumerate(drawn)
    ]


# The first that finds anything names the chart.
KINDS = {"pie": slices, "bar": bars, "box_and_whisker": boxes, "scatter": dots, "line": lines}
