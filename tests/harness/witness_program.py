"""Runs in a guest, and keeps data in its heap and in a file. Each step changes scattered bytes.

It reads `step N` or `report` from one named pipe, and answers with a line on another. The host
imports this too, to work out what the data must be. It imports little: that is slow to emulate.
"""

import os
from zlib import crc32

DATA_FILE = "/home/user/witness.data"
QUESTIONS = "/home/user/witness.in"
ANSWERS = "/home/user/witness.out"
SIZE = 4 << 20


def changes(medium: str, step: int) -> list[tuple[int, bytes]]:
    """Offsets and their new bytes. Some are zeros, which a store may be tempted to leave out."""
    found = []
    for index in range(40):
        label = f"{medium} {step} {index};".encode()
        data = label * (1 + crc32(label[::-1]) % 1500)
        found.append((crc32(label) % (SIZE - len(data)), data if index % 5 else bytes(len(data))))
    return found


def main() -> None:
    heap, steps = bytearray(SIZE), []
    file = os.open(DATA_FILE, os.O_RDWR | os.O_CREAT)
    os.ftruncate(file, SIZE)
    os.mkfifo(QUESTIONS)
    os.mkfifo(ANSWERS)
    # Open both ways, a pipe neither waits for its other end nor ends with it.
    questions = open(os.open(QUESTIONS, os.O_RDWR))
    answers = open(os.open(ANSWERS, os.O_RDWR), "w")
    print("ready", flush=True)
    for question in questions:
        checksums = []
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
                checksums = [crc32(heap), crc32(os.pread(file, SIZE, 0))]
        print(*checksums, *steps, file=answers, flush=True)


if __name__ == "__main__":
    main()
