"""Where a run may send what it likes: to its own processes, to name servers, and to `network_allow`."""

import contextlib
import functools
import ipaddress
import os
import re
import socket
import zlib
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

import psutil

from sweepgrad.spec.addresses import Address

DNS = 53
LISTENING = "0A"  # a socket's state in /proc/net/tcp
# Sockets that look up names and users, take the system's log, or serve a GPU's driver.
OF_THE_SYSTEM = re.compile(
    r"^/(run|var|dev)/(.*/)?(nscd|nslcd|sss|winbindd?|avahi-daemon|systemd/(resolve|userdb|journal)|log$|nvidia)"
    r"|/nvidia-mps"
)


class Destinations:
    def __init__(self, allowed: Sequence[Address], listening: Path) -> None:
        """`listening` is a folder that the run's ranks share, with a file for each port and socket that they serve."""
        self.allowed, self.listening = allowed, listening

    def note_port(self, port: int) -> None:
        self.listening.mkdir(exist_ok=True)
        (self.listening / f"{port}-{zlib.crc32(repr(own_hosts()).encode())}").write_text("\n".join(own_hosts()))

    def note_socket(self, path: str) -> None:
        self.listening.mkdir(exist_ok=True)
        self._file_of(path).touch()

    def _file_of(self, path: str) -> Path:
        return self.listening / f"socket-{zlib.crc32(os.fsencode(path))}"

    def is_open(self, host: str, port: int) -> bool:
        """`host` is a name or an IP address."""
        if port == DNS or any(not address.path and _is_for(address, host, port) for address in self.allowed):
            return True
        # Listing the folder also makes NFS show a file that another node has only just written.
        listeners = self.listening.glob(f"{port}-*")
        return any(_is_loopback(host) or host in file.read_text().split() for file in listeners)

    def is_open_socket(self, path: str) -> bool:
        named = [address.path for address in self.allowed if address.host is None]
        is_named = path in map(os.path.realpath, named)
        is_of_mps = os.path.dirname(path) == os.environ.get("CUDA_MPS_PIPE_DIRECTORY")
        return is_named or is_of_mps or bool(OF_THE_SYSTEM.search(path)) or self._file_of(path).exists()

    def allows_request(self, host: str, port: int, path: str) -> bool:
        if "/../" in f"{unquote(path)}/":
            return False
        return any(_is_for(one, host, port) and f"{path}/".startswith(f"{one.path}/") for one in self.allowed)


def _is_for(address: Address, host: str, port: int) -> bool:
    if address.host is None or address.port not in (None, port):
        return False
    # A name on the internet may share its IP address with any other site, so there the name itself must match.
    hosts = _resolve(address.host) if port not in (80, 443) or _is_nearby(host) else []
    return host in (address.host, *hosts) or (_is_loopback(host) and any(map(_is_loopback, hosts)))


@functools.cache
def _resolve(name: str) -> list[str]:
    with contextlib.suppress(OSError, UnicodeError):
        return [str(found[4][0]) for found in socket.getaddrinfo(name, None)]
    return []


@functools.cache
def own_hosts() -> list[str]:
    every = (one for some in psutil.net_if_addrs().values() for one in some)
    return [one.address.partition("%")[0] for one in every if one.family in (socket.AF_INET, socket.AF_INET6)]


def is_this_machine(host: str) -> bool:
    return _is_loopback(host) or host in own_hosts()


def is_a_free_port(host: str, port: int) -> bool:
    """On this machine. One that the firewall forwards to a container has no listener here, so it is tried."""
    if not is_this_machine(host) or port in listening_ports().values():
        return False
    try:
        socket.create_connection((host, port), 1).close()
    except OSError:
        return True
    return False


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return (address := ipaddress.ip_address(host)).is_loopback or address.is_unspecified
    return host == "localhost"


def _is_nearby(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_private
    return host == "localhost"


def listening_ports() -> dict[int, int]:
    """This machine's, by the inode of the socket."""
    found = {}
    for table in filter(os.path.exists, ("/proc/net/tcp", "/proc/net/tcp6")):
        with open(table) as rows:
            next(rows)
            for row in map(str.split, rows):
                if row[3] != LISTENING:  # Those come first, and the rest may be long.
                    break
                found[int(row[9])] = int(row[1].rpartition(":")[2], 16)
    return found
