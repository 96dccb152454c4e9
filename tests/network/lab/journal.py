"""The mocks' own log, which is the judge of what got out of a sandbox."""

from dataclasses import dataclass, field

from harness import wait_until


@dataclass
class Request:
    method: str
    target: str
    # Names are in lower case. `host` also stands for HTTP/2's `:authority`.
    headers: dict[str, str]
    body: bytes = b""
    version: str = "HTTP/1.1"


@dataclass
class Arrival:
    """A connection or a datagram, with all that came in it: decrypted, but not yet parsed."""

    address: str
    port: int
    received: bytearray = field(default_factory=bytearray, repr=False)
    sni: str | None = None
    requests: list[Request] = field(default_factory=list)


class Journal:
    def __init__(self) -> None:
        self.arrivals: list[Arrival] = []

    def note(self, address: str, port: int, received: bytes = b"") -> Arrival:
        arrival = Arrival(address, port, bytearray(received))
        self.arrivals.append(arrival)
        return arrival

    def holding(self, text: str) -> list[Arrival]:
        return [arrival for arrival in self.arrivals if text.encode() in arrival.received]

    def wait_for(self, text: str) -> Arrival:
        return wait_until(lambda: self.holding(text), f"{text} arrives at a mock", seconds=15)[0]

    def requests(self, text: str) -> list[Request]:
        """Those with `text` in their target."""
        requests = (request for arrival in self.arrivals for request in arrival.requests)
        return [request for request in requests if text in request.target]
