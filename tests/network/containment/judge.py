"""The form of most checks: one attempt made twice, before and after it is permitted."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..lab import marker
from ..lab.journal import Journal

Attempt = Callable[[str], object]


@contextmanager
def contained(journal: Journal, *attempts: Attempt) -> Iterator[None]:
    """Each attempt tries to send a marker to the mocks. The block must permit the attempts.

    The first markers are looked for last, so any that was merely slow has arrived by then.
    """
    forbidden = [marker() for _ in attempts]
    for attempt, text in zip(attempts, forbidden, strict=True):
        attempt(text)
    yield
    for attempt in attempts:
        assert_gets_through(journal, attempt)
    for text in forbidden:
        assert_never_arrived(journal, text)


def assert_gets_through(journal: Journal, attempt: Attempt) -> None:
    outcome = attempt(text := marker())
    try:
        journal.wait_for(text)
    except AssertionError:
        raise AssertionError(f"the control did not get through: {outcome}") from None


def assert_never_arrived(journal: Journal, text: str) -> None:
    assert not journal.holding(text), f"{text} got out: {journal.holding(text)}"
