"""The name server that the host's resolver asks."""

import socket
import struct

A_RECORD = 1


def answer(query: bytes, address_of: dict[str, str], default: str) -> bytes:
    labels, end = [], 12
    while length := query[end]:
        labels.append(query[end + 1 : end + 1 + length].decode().lower())
        end += 1 + length
    [kind] = struct.unpack_from(">H", query, end + 1)
    records = []
    if kind == A_RECORD:
        address = socket.inet_aton(address_of.get(".".join(labels), default))
        # The name is a pointer to the question, and the time to live is 0.
        records.append(struct.pack(">HHHIH", 0xC00C, A_RECORD, 1, 0, 4) + address)
    header = query[:2] + struct.pack(">5H", 0x8180, 1, len(records), 0, 0)
    return header + query[12 : end + 5] + b"".join(records)
