"""Runs in a guest, and keeps data in its heap and in a file. Each step changes scattered bytes.

It reads `step N` or `report` from one named pipe, and answers on another. The host imports this
too, to work out what the data must be.
"""

import hashlib
import json
import os
import random
import sys
from collections.abc import Iterator

DATA_FILE = "/home/user/witness.data"
QUESTIONS = "/home/user/witness.in"
ANSWERS = "/home/user/witness.out"
SIZE = 4 << 20


def changes(medium: str, step: int) -> Iterator[tuple[int, bytes]]:
    """Offsets and their new bytes. Some are zeros, which a store may be tempted to leave out."""
    chance = random.Random(f"{medium} {step}")
    for _ in range(40):
        length = chance.randrange(1, 20_000)
        data = bytes(length) if chance.random() < 0.2 else chance.randbytes(length)
        yield chance.randrange(SIZE - length), data


def main() -> None:
    heap, steps = bytearray(SIZE), []
    file = os.open(DATA_FILE, os.O_RDWR | os.O_CREAT)
    os.ftruncate(file, SIZE)
    os.mkfifo(QUESTIONS)
    os.mkfifo(ANSWERS)
    print("ready", flush=True)
    for question in open(os.open(QUESTIONS, os.O_RDWR)):
        answer = {"steps": steps}
        match question.split():
            case ["step", number]:
                steps.append(int(number))
                for offset, data in changes("memory", steps[-1]):
                    heap[offset : offset + len(data)] = data
                for offset, data in changes("disk", steps[-1]):
                    os.pwrite(file, data, offset)
            case ["report"]:
                # Or the answer would come from the page cache, and say nothing of the disk.
                os.fsync(file)
                os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
                answer["memory"] = hashlib.sha256(heap).hexdigest()
                answer["disk"] = hashlib.sha256(os.pread(file, SIZE, 0)).hexdigest()
            case _:
                sys.exit(f"unknown question: {question}")
        with open(ANSWERS, "w") as answers:
            json.dump(answer, answers)


if __name__ == "__main__":
    main()
