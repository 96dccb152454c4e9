"""Makes a sandbox's copies draw different random numbers.

A generator that the user has seeded is left alone, since they asked for the same numbers.
"""

import functools
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy.random

PRUNING_STEP = 1000

seeded = {"random": False, "numpy": False}
# The bit generators behind each `default_rng()` that was given no seed.
unseeded: list[Any] = []


def noting(name: str, seed: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(seed)
    def wrapper(*arguments: Any, **named: Any) -> Any:
        result = seed(*arguments, **named)
        seeded[name] = next(iter([*arguments, *named.values()]), None) is not None
        return result

    return wrapper


@functools.wraps(numpy.random.default_rng)
def default_rng(seed: Any = None) -> Any:
    generator = default_rng.__wrapped__(seed)
    if seed is None:
        if len(unseeded) % PRUNING_STEP == 0:
            # Bit generators allow no weak references. An unused one has three references: the
            # list's, the loop's and the call's.
            unseeded[:] = [bits for bits in unseeded if sys.getrefcount(bits) > 3]
        unseeded.append(generator.bit_generator)
    return generator


def reseed() -> None:
    for name, module in ("random", random), ("numpy", numpy.random):
        if not seeded[name]:
            module.seed()
    for bits in unseeded:
        bits.state = type(bits)().state


for name, module, functions in (
    ("random", random, ("seed", "setstate")),
    ("numpy", numpy.random, ("seed", "set_state")),
):
    for function in functions:
        setattr(module, function, noting(name, getattr(module, function)))
numpy.random.default_rng = default_rng
