"""The system calls that name an address. A connection that is not the run's own is led to the proxy."""

import errno
import functools
import ipaddress
import os
import socket
import struct
from stat import S_ISSOCK

from sweepgrad.sandbox.files.changes import Changes
from sweepgrad.sandbox.files.view import mode_of
from sweepgrad.sandbox.kernel.call import AT_FDCWD, Call, Handler
from sweepgrad.sandbox.kernel.libc import failure
from sweepgrad.sandbox.network import destinations
from sweepgrad.sandbox.network.proxy import Proxy

LONGEST_ADDRESS, LONGEST_SOCKET_PATH = 128, 107
MESSAGE = struct.Struct("PI")  # the start of struct msghdr: the address and its length
MESSAGE_IN_A_LIST = 64  # the size of struct mmsghdr


class SocketCalls:
    def __init__(self, changes: Changes | None, proxy: Proxy | None) -> None:
        """With no `changes` the files are the real ones, and with no `proxy` the network is open."""
        self.changes, self.proxy = changes, proxy

    def handlers(self) -> dict[str, Handler]:
        table: dict[str, Handler] = {"bind": self.bind, "connect": self.connect, "sendto": self.send_to}
        if self.proxy:
            table |= {"listen": self.listen, "sendmsg": self.send_messages, "sendmmsg": self.send_messages}
        return table

    def bind(self, call: Call) -> None:
        if not (path := _socket_path(call, _address(call, 1))):
            return
        if self.changes:
            place = self.changes.view.find(path, False, call.thread)
            if place.mode:
                raise failure(errno.EADDRINUSE)
            _point_at_socket(call, 1, path := self.changes.to_make(place))
        if self.proxy:
            self.proxy.destinations.note_socket(os.path.realpath(path))

    def listen(self, call: Call) -> None:
        def note(result: int) -> int:
            inode = os.stat(call.in_proc(call.integer(0))).st_ino
            if self.proxy and (port := destinations.listening_ports().get(inode)):
                self.proxy.destinations.note_port(port)
            return result

        if _is_a_stream(call):
            call.after = note

    def connect(self, call: Call) -> None:
        address = _address(call, 1)
        if path := _socket_path(call, address):
            return _point_at_socket(call, 1, self._socket_on_disk(call, path))
        if not self.proxy or not (to := self._forbidden(address)):
            return
        host, port = to
        if not _is_a_stream(call):
            # The host stays, since programs connect such a socket only to learn which interface leads there.
            other = address[:2] + struct.pack("!H", self.proxy.sink_for(host, port)) + address[4:]
        elif destinations.is_a_free_port(host, port):
            raise failure(errno.ECONNREFUSED)  # Whoever looks for one expects this, and not the proxy.
        else:
            other = _on_loopback(address, self.proxy.port_for(host, port))
        call.arguments[1] = call.lend(other)

    def send_to(self, call: Call) -> None:
        address = _address(call, 4)
        if path := _socket_path(call, address):
            _point_at_socket(call, 4, self._socket_on_disk(call, path))
        elif self.proxy and (to := self._forbidden(address)):
            self.proxy.note_held(*to, "packets")
            call.answer(call.arguments[2])

    def send_messages(self, call: Call) -> None:
        for number in range(call.integer(2) if call.name == "sendmmsg" else 1):
            start = call.read(call.arguments[1] + number * MESSAGE_IN_A_LIST, MESSAGE.size)
            if len(start) < MESSAGE.size:  # The process has just been killed.
                raise failure(errno.EFAULT)
            at, length = MESSAGE.unpack(start)
            address = call.read(at, min(length, LONGEST_ADDRESS)) if at else b""
            if path := _socket_path(call, address):
                self._socket_on_disk(call, path)
            elif self.proxy and (to := self._forbidden(address)):
                self.proxy.note_held(*to, "packets")
                raise failure(errno.ENETUNREACH)

    def _forbidden(self, address: bytes) -> tuple[str, int] | None:
        """The host and port, if it is an IP address that the run may not simply send to."""
        to = _host_and_port(address)
        return to if to and self.proxy and not self.proxy.destinations.is_open(*to) else None

    def _socket_on_disk(self, call: Call, path: str) -> str:
        """Raises for another program's, such as a database's or Docker's."""
        on_disk = self.changes.view.find(path, True, call.thread).on_disk if self.changes else os.path.realpath(path)
        if self.proxy and S_ISSOCK(mode_of(on_disk)) and not self.proxy.destinations.is_open_socket(on_disk):
            self.proxy.journal.note("held", what="a connection", to=on_disk)
            raise failure(errno.ECONNREFUSED)
        return on_disk


def _address(call: Call, place: int) -> bytes:
    return call.read(call.arguments[place], max(0, min(call.integer(place + 1), LONGEST_ADDRESS)))


def _family(address: bytes) -> int:
    return int.from_bytes(address[:2], "little")


def _is_a_stream(call: Call) -> bool:
    protocol = os.getxattr(call.in_proc(call.integer(0)), "system.sockprotoname")
    return b"TCP" in protocol


def _host_and_port(address: bytes) -> tuple[str, int] | None:
    port = int.from_bytes(address[2:4], "big")
    if _family(address) == socket.AF_INET and len(address) >= 8:
        return str(ipaddress.IPv4Address(address[4:8])), port
    if _family(address) == socket.AF_INET6 and len(address) >= 24:
        host = ipaddress.IPv6Address(address[8:24])
        return str(host.ipv4_mapped or host), port
    return None


def _on_loopback(address: bytes, port: int) -> bytes:
    start, host = address[:2] + struct.pack("!H", port), socket.inet_aton("127.0.0.1")
    if _family(address) == socket.AF_INET6:
        host = bytes(4) + ipaddress.IPv6Address("::ffff:127.0.0.1").packed
    return (start + host).ljust(len(address), b"\0")


def _socket_path(call: Call, address: bytes) -> str | None:
    """Absolute, if it is the address of a Unix socket that is a file."""
    if _family(address) != socket.AF_UNIX or not (path := os.fsdecode(address[2:].partition(b"\0")[0])):
        return None
    return path if path.startswith("/") else f"{call.opened_as(AT_FDCWD)}/{path}"


def _point_at_socket(call: Call, place: int, path: str) -> None:
    if len(os.fsencode(path)) > LONGEST_SOCKET_PATH:
        folder, name = os.path.split(path)
        path = f"/proc/{os.getpid()}/fd/{_kept_open(folder, os.stat(folder).st_ino)}/{name}"
    address = struct.pack("H", socket.AF_UNIX) + os.fsencode(path) + b"\0"
    call.arguments[place : place + 2] = call.lend(address), len(address)


@functools.cache
def _kept_open(folder: str, inode: int) -> int:
    """The inode tells a folder from an earlier one of the same name."""
    return os.open(folder, os.O_PATH)
