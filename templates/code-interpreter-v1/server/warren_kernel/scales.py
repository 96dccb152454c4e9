"""Turns positions along one of Matplotlib's axes back into the values that were plotted."""

import re
from datetime import tzinfo
from typing import Any

import pandas
from matplotlib import dates
from matplotlib.category import UnitData
from matplotlib.ticker import FixedFormatter, FuncFormatter

DATE_FORMATTERS = (dates.AutoDateFormatter, dates.ConciseDateFormatter, dates.DateFormatter)
# The `s` of "Time (s)" or "Time [s]".
UNIT = re.compile(r"\s\((.*?)\)|\[(.*?)\]")


class Scale:
    """Reads the axis once, since Matplotlib lays its ticks out again at every question."""

    def __init__(self, axis: Any) -> None:
        formatter, units = axis.get_major_formatter(), axis.get_units()
        self._name, self._title = axis.axis_name, axis.get_label_text()
        self._ticks = [float(tick) for tick in axis.get_majorticklocs()]
        self._tick_labels = [label.get_text() for label in axis.get_majorticklabels()]
        self._zone = units if isinstance(units, tzinfo) else None
        # pandas draws a regular time series against a count of its periods.
        self._period = getattr(formatter, "freq", None)
        self._kind = str(axis.get_scale())
        self._names: dict[float, str] = {}
        if self._period or isinstance(formatter, DATE_FORMATTERS):
            self._kind = "datetime"
        elif isinstance(units, UnitData):
            self._kind = "categorical"
            self._names = {position: str(name) for name, position in units._mapping.items()}
        elif isinstance(formatter, FixedFormatter | FuncFormatter):
            self._names = dict(zip(self._ticks, self._tick_labels, strict=False))

    def titles(self) -> dict[str, Any]:
        found = UNIT.search(self._title)
        unit = found and (found[1] or found[2])
        return {f"{self._name}_label": self._title or None, f"{self._name}_unit": unit}

    def ticks(self) -> dict[str, Any]:
        return {
            f"{self._name}_scale": self._kind,
            f"{self._name}_ticks": [self._number_or_date(tick) for tick in self._ticks],
            f"{self._name}_tick_labels": self._tick_labels,
        }

    def value(self, position: float) -> float | str:
        is_category = self._kind == "categorical"
        return self.label(position) if is_category else self._number_or_date(position)

    def label(self, position: float) -> str:
        """Bars in a group stand beside their name, at the nearest whole number."""
        if self._kind == "datetime":
            return str(self._number_or_date(position))
        name = self._names.get(position) or self._names.get(round(position, 0))
        return name or f"{position:.12g}"

    def _number_or_date(self, position: float) -> float | str:
        if self._period:
            period = pandas.Period(ordinal=int(position), freq=self._period)
            return str(period.start_time.isoformat())
        if self._kind == "datetime":
            moment = dates.num2date(position, self._zone)
            return str((moment if self._zone else moment.replace(tzinfo=None)).isoformat())
        return float(position)
