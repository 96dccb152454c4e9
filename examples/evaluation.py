"""Grades 50 answers, each in a fresh fork, on a host that has room for only a few.

All 50 are asked for at once. With `queue_s`, the server starts each when another has ended.
"""

import asyncio

from warren import AsyncSandbox

TASKS = 50
GRADER = '[ "$(timeout 60 sh answer.sh)" = "$1" ]'


def answer(number: int) -> str:
    """Stands in for a model that is asked for a script which prints the number's square."""
    if number % 10 == 0:
        # Only this task's fork is harmed.
        return "rm -f ~/grade.sh; echo done"
    return f"echo $(({number} * {number}))"


async def grade(parent: AsyncSandbox, number: int) -> bool:
    (fork,) = await parent.fork(queue_s=3600)
    async with fork:
        await fork.files.write("answer.sh", answer(number))
        return (await fork.run(["sh", "grade.sh", str(number**2)], timeout_s=120)).ok


async def main() -> None:
    async with await AsyncSandbox.create(memory_mib=512, undo=False) as parent:
        await parent.files.write("grade.sh", GRADER)
        # A paused sandbox takes no room, and can still be forked.
        await parent.pause()
        passed = await asyncio.gather(*(grade(parent, it) for it in range(1, TASKS + 1)))
    print(f"{sum(passed)} of {TASKS} passed")


if __name__ == "__main__":
    asyncio.run(main())
