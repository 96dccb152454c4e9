"""Tries several ways to do a job, each in a fork, and keeps the best in the original sandbox."""

import asyncio

from warren import AsyncSandbox

WAYS = [
    "gzip -1 log.txt",
    "gzip -9 log.txt",
    "head -c 100 log.txt | gzip > log.txt.gz && rm log.txt",
]
SCORE = "gzip -dc log.txt.gz | sha256sum --check --quiet sum && stat --format %s log.txt.gz"


async def attempt(fork: AsyncSandbox, way: str) -> float:
    await fork.run(way)
    score = await fork.run(SCORE)
    print(f"{way}: {score.stdout.strip() + ' bytes' if score.ok else 'loses data'}")
    return int(score.stdout) if score.ok else float("inf")


async def main() -> None:
    async with await AsyncSandbox.create(memory_mib=512) as box:
        (await box.run("cat /var/lib/dpkg/status > log.txt; sha256sum < log.txt > sum")).check()
        forks = await box.fork(len(WAYS))
        scores = await asyncio.gather(*map(attempt, forks, WAYS))
        best = scores.index(min(scores))
        await box.promote(forks[best])
        kept = await box.files.stat("log.txt.gz")
        print(f"Kept {WAYS[best]}: {kept['size']} bytes")


if __name__ == "__main__":
    asyncio.run(main())
