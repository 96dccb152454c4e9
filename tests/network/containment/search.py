"""Reads what a guest holds and what the server stores, to look for texts in it."""

import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import lz4.block
from harness import MIB, Vm

PAGE = 4096
BLOCK = 4 * MIB
LAYER_MAGIC = b"WRNLAYR2"
LAYER_HEADER_BYTES = 128


def found_in(blocks: Iterable[bytes], texts: Iterable[str]) -> set[str]:
    """A text counts as found if either half is: the other may lie on a page far away."""
    halves = {
        half.encode(): text
        for text in texts
        for half in (text[: len(text) // 2], text[len(text) // 2 :])
    }
    found = set()
    for block in blocks:
        found.update([text for half, text in halves.items() if text not in found and half in block])
    return found


def contents(*files: Path) -> Iterator[bytes]:
    """Without their holes."""
    for file in files:
        with file.open("rb") as opened:
            descriptor, offset = opened.fileno(), 0
            while offset < os.fstat(descriptor).st_size:
                try:
                    offset = os.lseek(descriptor, offset, os.SEEK_DATA)
                except OSError:
                    break
                length = min(BLOCK, os.lseek(descriptor, offset, os.SEEK_HOLE) - offset)
                yield os.pread(descriptor, length, offset)
                offset += length


def memory(vm: Vm) -> Iterator[bytes]:
    """The VMM's writable memory, which holds the guest's, except where it was never touched."""
    with (vm.proc / "mem").open("rb", 0) as mem, (vm.proc / "pagemap").open("rb", 0) as page_map:
        for line in (vm.proc / "maps").read_text().splitlines():
            span, permissions, *_ = line.split()
            if not permissions.startswith("rw") or "anon_inode:" in line:
                continue
            start, end = (int(number, 16) for number in span.split("-"))
            for offset in range(start, end, BLOCK):
                length = min(BLOCK, end - offset)
                entries = os.pread(page_map.fileno(), length // PAGE * 8, offset // PAGE * 8)
                # An entry's top two bits say that its page is present, or swapped out.
                if max(entries[7::8]) >> 6:
                    yield os.pread(mem.fileno(), length, offset)


def unpacked(layer: Path) -> Iterator[bytes]:
    """The pages that a layer stores, whose format docs/storage.md gives."""
    with layer.open("rb") as file:
        header = file.read(LAYER_HEADER_BYTES)
        assert header.startswith(LAYER_MAGIC)
        file.seek(*struct.unpack_from("<Q", header, 40))
        [records] = struct.unpack("<I", file.read(4))
        lengths = struct.unpack(f"<{records}H", file.read(2 * records))
        file.seek(LAYER_HEADER_BYTES)
        for length in lengths:
            record = file.read(length)[:-8]
            is_packed = len(record) % PAGE
            yield lz4.block.decompress(record, uncompressed_size=4 * PAGE) if is_packed else record
