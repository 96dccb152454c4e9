"""An agent mends a failing test, and each attempt that does not help is undone.

`propose` stands in for a model. Give yours the same two arguments.
"""

from warren import Sandbox

PRICES = """
def total(prices):
    return sum(float(price) for price in prices)
"""
TEST = """
from prices import total
assert total(["1,200.50", "3"]) == 1203.5
"""
ATTEMPTS = [
    "rm prices.py",
    "sed -i 's/float(price)/float(price.split(\",\")[0])/' prices.py",
    'sed -i \'s/float(price)/float(price.replace(",", ""))/\' prices.py',
]


def propose(failure: str, tried: list[str]) -> str:
    return next(attempt for attempt in ATTEMPTS if attempt not in tried)


def main() -> None:
    with Sandbox.create(memory_mib=512) as box:
        box.files.write("prices.py", PRICES)
        box.files.write("test.py", TEST)
        tried: list[str] = []
        test = box.run("python3 -B test.py")
        while not test.ok:
            tried.append(propose(test.stderr, tried))
            attempt = box.run(tried[-1])
            test = box.run("python3 -B test.py")
            if not test.ok:
                print(f"Undoing `{tried[-1]}`: {test.stderr.splitlines()[-1]}")
                box.undo(before=attempt.step)
            elif attempt.step:
                print(box.patch(step=attempt.step).decode())


if __name__ == "__main__":
    main()
