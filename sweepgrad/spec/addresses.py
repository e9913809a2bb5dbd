"""The key `network_allow`: the addresses that a script may send to."""

from typing import Any, NamedTuple
from urllib.parse import urlsplit

from sweepgrad.spec import values

PORTS = {"http": 80, "ws": 80, "https": 443, "wss": 443}


class Address(NamedTuple):
    host: str | None  # None for a Unix socket
    port: int | None  # None for any
    path: str  # of the socket, or the start of the requests' paths. Empty for all that is sent to the host


def read(key: str, value: Any) -> str:
    """The clean form has spaces between the addresses."""
    words = [str(item) for item in value] if isinstance(value, list) else str(value).replace("+", " ").split()
    for word in words:
        try:
            parse(word)
        except ValueError:
            fix = "give HOST:PORT, a URL or the path of a socket, and join several with +."
            raise values.refuse(key, word, fix) from None
    return " ".join(words)


def parse(word: str) -> Address:
    if word.startswith("/"):
        return Address(None, None, word)
    parts = urlsplit(word if "://" in word else f"//{word}")
    if not parts.hostname or parts.hostname.isdigit() or "*" in parts.hostname:
        raise ValueError(word)
    path = parts.path.rstrip("/") if parts.scheme in ("", "http", "https") else ""
    return Address(parts.hostname, parts.port or PORTS.get(parts.scheme), path)
