"""Adds a value's data to the forms in which it is displayed, as E2B's interpreter does."""

import json
import sys
from collections.abc import Callable
from typing import Any

from IPython import get_ipython
from IPython.core.formatters import BaseFormatter

# Beyond this, the data would dwarf the text or the picture that it goes with.
MAX_VALUES = 1_000_000
MAX_BYTES = 16 << 20


def columns(frame: Any) -> Any:
    if frame.size > MAX_VALUES or not frame.columns.is_unique:
        return None
    known = frame.astype(object).where(frame.notna(), None)
    return {str(name): list(map(cell, column)) for name, column in known.items()}


def cell(value: Any) -> Any:
    """One odd column, as of decimals or intervals, does not cost a table all its data."""
    is_plain = isinstance(value, str | int | float | list | dict | None)
    return (
        value if is_plain or hasattr(value, "isoformat") or hasattr(value, "tolist") else str(value)
    )


def chart(figure: Any) -> Any:
    from .charts import describe_figure

    sizes = [line.get_xydata().size for axes in figure.axes for line in axes.lines]
    sizes += [dots.get_offsets().size for axes in figure.axes for dots in axes.collections]
    return describe_figure(figure) if sum(sizes) <= MAX_VALUES else None


def itself(value: Any) -> Any:
    return value if len(value) <= MAX_VALUES else None


def simplify(value: Any) -> Any:
    """Takes dates and NumPy's values, and raises for anything else."""
    if getattr(value, "size", 0) > MAX_VALUES:
        raise OverflowError
    return value.isoformat() if hasattr(value, "isoformat") else value.tolist()


def register(media_type: str, kinds: list[tuple[str, str]], describe: Callable[[Any], Any]) -> None:
    """`kinds` are classes, each as its module and name, since importing them here would be slow."""

    def formatted(shown: Any) -> Any:
        classes = tuple(getattr(sys.modules.get(module), name, ()) for module, name in kinds)
        if not isinstance(shown, classes):
            return None
        try:
            text = json.dumps(describe(shown), default=simplify, ensure_ascii=False).encode()
        # An exotic value must not fail the cell that shows it.
        except Exception:
            return None
        # JSON has no NaN or infinity.
        return json.loads(text, parse_constant=lambda _: None) if len(text) <= MAX_BYTES else None

    display = get_ipython().display_formatter
    formatter = BaseFormatter(parent=display, format_type=media_type, print_method="_repr_e2b_")
    formatter._return_type = (dict, list)
    formatter.for_type(object, formatted)
    display.formatters[media_type] = formatter
    display.active_types = [*display.active_types, media_type]


register("e2b/data", [("pandas", "DataFrame")], columns)
register("e2b/chart", [("matplotlib.figure", "Figure")], chart)
register("e2b/json", [("builtins", "dict"), ("builtins", "list")], itself)
