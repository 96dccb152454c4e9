"""Reads the data back out of a Matplotlib figure, in the shape of E2B's `chart`."""

from typing import Any

from matplotlib import rcParams
from matplotlib.collections import PathCollection
from matplotlib.colors import to_rgba
from matplotlib.container import BarContainer, ErrorbarContainer
from matplotlib.patches import PathPatch, Wedge
from numpy import ma, nan

from .scales import Scale

Chart = dict[str, Any]
Scales = tuple[Scale, Scale]


def describe_figure(figure: Any) -> Chart | None:
    if not any(axes.has_data() for axes in figure.axes):
        return None
    charts = [describe_axes(axes) for axes in figure.axes]
    if len(charts) == 1:
        return charts[0]
    title = figure._suptitle.get_text() if figure._suptitle else None
    return {"type": "superchart", "title": title, "elements": charts}


def describe_axes(axes: Any) -> Chart:
    x, y = scales = Scale(axes.xaxis), Scale(axes.yaxis)
    chart = {"title": axes.get_title() or None, **x.titles(), **y.titles()}
    # In three dimensions, the positions are those on the page.
    if axes.name != "3d":
        for kind, find in ("pie", slices), ("bar", bars), ("box_and_whisker", boxes):
            if elements := find(axes, scales):
                return {**chart, "type": kind, "elements": elements}
        scattered, joined = dots(axes, scales), lines(axes, scales)
        # The format has no type for a chart with both.
        if bool(scattered) != bool(joined):
            kind, elements = ("scatter", scattered) if scattered else ("line", joined)
            return {**chart, **x.ticks(), **y.ticks(), "type": kind, "elements": elements}
    return {**chart, "type": "unknown", "elements": []}


def name_of(artist: Any, otherwise: str) -> str:
    label = artist.get_label()
    return otherwise if not label or label.startswith("_") else str(label)


def series(scales: Scales, label: str, points: Any) -> Chart:
    x, y = scales
    return {"label": label, "points": [(x.value(a), y.value(b)) for a, b in points.tolist()]}


def slices(axes: Any, _: Scales) -> list[Chart]:
    return [
        {"label": it.get_label(), "angle": round(abs(it.theta2 - it.theta1), 4), "radius": it.r}
        for it in axes.patches
        if isinstance(it, Wedge)
    ]


def bars(axes: Any, scales: Scales) -> list[Chart]:
    groups = [it for it in axes.containers if isinstance(it, BarContainer)]
    found = []
    for number, group in enumerate(groups):
        lies = group.orientation == "horizontal"
        for bar in group:
            scale, start, width, value = (
                (scales[1], bar.get_y(), bar.get_height(), bar.get_width())
                if lies
                else (scales[0], bar.get_x(), bar.get_width(), bar.get_height())
            )
            label, name = scale.label(start + width / 2), name_of(group, f"Group {number}")
            found.append({"label": label, "group": name, "value": float(value)})
    return found


def boxes(axes: Any, scales: Scales) -> list[Chart]:
    """Matplotlib keeps no record of a box plot, only the outlines and the lines around them."""
    drawn = [it for it in axes.lines if it.get_marker() != rcParams["boxplot.meanprops.marker"]]
    strokes = [line.get_xydata() for line in drawn]
    outlines = [it.get_path().vertices[:5] for it in axes.patches if isinstance(it, PathPatch)]
    found = []
    for outline in filter(is_rectangle, outlines + strokes):
        # A box is drawn across its own width first.
        across = 0 if outline[0][1] == outline[1][1] else 1
        along, left, right = 1 - across, outline[:, across].min(), outline[:, across].max()
        near = [
            (line.get_linestyle(), points[:, across], points[:, along])
            for line, points in zip(drawn, strokes, strict=True)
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
                "label": scales[across].label((left + right) / 2),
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


def dots(axes: Any, scales: Scales) -> list[Chart]:
    clouds = [it for it in axes.collections if isinstance(it, PathCollection)]
    return [
        series(scales, name_of(it, f"Dataset {number}"), ma.filled(it.get_offsets(), nan))
        for number, it in enumerate(cloud for cloud in clouds if len(cloud.get_offsets()))
    ]


def lines(axes: Any, scales: Scales) -> list[Chart]:
    error_bars = [it for it in axes.containers if isinstance(it, ErrorbarContainer)]
    caps = {cap for it in error_bars for cap in it.lines[1]}
    # Error bars keep their line's name, and seaborn gives it to an empty line of the same colour.
    named = {it.lines[0]: it for it in error_bars}
    by_colour = {to_rgba(it.get_color()): it for it in axes.lines if not len(it.get_xydata())}
    found: list[Chart] = []
    for line in axes.lines:
        # Guides such as `axhline` are placed on the page, and not among the data.
        if len(line.get_xydata()) and line.get_transform() == axes.transData and line not in caps:
            holder = named.get(line) or by_colour.get(to_rgba(line.get_color()), line)
            name = name_of(line, name_of(holder, f"Line {len(found)}"))
            found.append(series(scales, name, line.get_xydata()))
    return found
