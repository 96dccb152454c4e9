"""Totals a CSV file of orders by region and by product, and writes summary.json.

warren run --in orders.csv --in summarize.py --out summary.json -- python3 summarize.py orders.csv
"""

import csv
import json
import sys
from collections import defaultdict
from decimal import Decimal
from pathlib import Path

Order = dict[str, str]


def revenue(order: Order) -> Decimal:
    return int(order["quantity"]) * Decimal(order["unit_price"])


def revenue_by(column: str, orders: list[Order]) -> dict[str, float]:
    totals: defaultdict[str, Decimal] = defaultdict(Decimal)
    for order in orders:
        totals[order[column]] += revenue(order)
    return {name: float(totals[name]) for name in sorted(totals, key=lambda name: -totals[name])}


def main(path: str) -> None:
    with open(path, newline="", encoding="utf-8") as file:
        orders = list(csv.DictReader(file))
    print(f"Read {len(orders)} orders from {path}")
    summary = {
        "orders": len(orders),
        "revenue": float(sum(map(revenue, orders))),
        "by_region": revenue_by("region", orders),
        "by_product": revenue_by("product", orders),
    }
    Path("summary.json").write_text(json.dumps(summary, indent=2) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: summarize.py ORDERS.csv")
    main(sys.argv[1])
