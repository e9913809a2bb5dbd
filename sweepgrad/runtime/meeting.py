"""How ranks find each other: at a store of rank 0's, whose address no host name has to give."""

import contextlib
import datetime
import ipaddress
import os
import socket
import time
from dataclasses import dataclass
from typing import Any

import psutil
import torch.distributed as dist

from sweepgrad.errors import TaskError
from sweepgrad.folder.files import read_json, write_json
from sweepgrad.folder.round import Round

NEVER = datetime.timedelta(days=7)  # The supervisor decides what a hang is, not a collective's own timeout.
LOOPBACK = "127.0.0.1"
DIAL_S = (1, 5)  # for each address: a first round, and a more patient one
POLL_S = 0.005  # for rank 0's address. Every start of ranks waits for it.
BACKLOG = 4096  # All ranks connect at once.


@dataclass(frozen=True)
class RankInfo:
    """A rank's place among the others, and its share of the machine."""

    rank: int
    world_size: int
    local_rank: int
    local_size: int
    threads: int
    cores: int | None  # that the ranks of this node share; None when a scheduler gave each its own
    node: int = 0


@dataclass(frozen=True)
class Meeting:
    store: dist.TCPStore
    host: str  # rank 0's address, at which every rank can reach it
    port: int


def meet(rank_info: RankInfo, round: Round) -> Meeting:
    """Rank 0 listens on a port that the system picks, and tells the others through the round's folder.

    It also points gloo at the interface that leads there. By itself gloo takes whatever the host's name resolves to,
    which on many nodes is loopback.
    """
    one_node = rank_info.local_size == rank_info.world_size
    if rank_info.rank == 0:
        store, port = _serve(LOOPBACK if one_node else "")
        host = LOOPBACK
        write_json(round.address_file, {"port": port, "hosts": [] if one_node else _own_addresses()}, durable=False)
    else:
        while (address := read_json(round.address_file)) is None:
            time.sleep(POLL_S)
        port = address["port"]
        host = _first_to_answer(address["hosts"], port) if rank_info.node else LOOPBACK
        store = dist.TCPStore(host, port, None, False, NEVER)
        if rank_info.node:
            store.compare_set("host", "", host)
    if not one_node:
        host = store.get("host").decode()
    if interface := _interface_to(host):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return Meeting(store, host, port)


def _serve(host: str) -> tuple[dist.TCPStore, int]:
    listener = socket.create_server((host, 0), backlog=BACKLOG)
    port = listener.getsockname()[1]
    # multi_tenant: a script's own init_process_group then finds this server, and does not bind the port again.
    options: dict[str, Any] = {"wait_for_workers": False, "multi_tenant": True, "master_listen_fd": listener.detach()}
    try:
        return dist.TCPStore(LOOPBACK, port, None, True, NEVER, **options), port
    except NotImplementedError:  # In torch 2.6, only the older backend takes a socket.
        return dist.TCPStore(LOOPBACK, port, None, True, NEVER, use_libuv=False, **options), port


def _interfaces() -> dict[str, str]:
    """By IPv4 address. An alias such as eth0:1 is a name of its own, as it is to gloo."""
    every = psutil.net_if_addrs().items()
    return {one.address: name for name, some in every for one in some if one.family == socket.AF_INET}


def _own_addresses() -> list[str]:
    """First those of the interface that the user chose, then the one behind this host's name, and loopback last."""
    interfaces, chosen, named = _interfaces(), os.environ.get("GLOO_SOCKET_IFNAME", "").split(","), None
    with contextlib.suppress(OSError):
        named = socket.gethostbyname(socket.gethostname())
    return sorted(interfaces, key=lambda a: (interfaces[a] not in chosen, _is_loopback(a), a != named))


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _first_to_answer(hosts: list[str], port: int) -> str:
    for seconds in DIAL_S:
        for host in hosts:
            with contextlib.suppress(OSError), socket.create_connection((host, port), seconds):
                return host
    tried = ", ".join(host for host in hosts if not _is_loopback(host)) or "loopback, its only address"
    raise TaskError(
        f"{socket.gethostname()} cannot reach rank 0's node at {tried}. Ranks need TCP on any high port between "
        "nodes: ask your site to allow it, or keep world_size within hydra.launcher.ranks_per_node."
    )


def _interface_to(host: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))  # This sends nothing. It only looks up the route.
        return _interfaces().get(probe.getsockname()[0])
