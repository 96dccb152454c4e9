"""Prints the table of checks. A test's docstring is its control: what shows that it can fail."""

import pytest
from harness import VMM

# By test id: result, check, and control or remark.
rows = {}


def result_of(report):
    if hasattr(report, "wasxfail"):
        return "WARN"
    if report.failed:
        return "FAIL" if report.when == "call" else "ERROR"
    return "SKIP" if report.skipped else "pass"


def remark_on(report):
    """Why a check was skipped, or only warns."""
    if hasattr(report, "wasxfail"):
        return report.wasxfail.removeprefix("reason: ")
    return report.longrepr[2].removeprefix("Skipped: ") if report.skipped else None


# The outermost wrapper, so that an expected failure has been marked as one.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    if report.when == "call" or not report.passed:
        check = item.name.removeprefix("test_").replace("_", " ").replace("[", ": ").rstrip("]")
        rows[item.nodeid] = (result_of(report), check, remark_on(report) or item.function.__doc__)


def pytest_terminal_summary(terminalreporter):
    if not rows:
        return
    terminalreporter.section(f"containment on {VMM}")
    width = max(len(check) for _, check, _ in rows.values())
    for result, check, remark in [("RESULT", "CHECK", "CONTROL"), *rows.values()]:
        line = f"{result:6}  {check:{width}}  {remark}"
        terminalreporter.line(line, red=result in ("FAIL", "ERROR"), yellow=result == "WARN")
    if VMM == "qemu":
        terminalreporter.line("QEMU's emulator is not a security boundary, whatever passes here.")
