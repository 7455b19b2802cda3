"""Every account of a machine can reach a loopback port, but not every one may read the store."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from statecache.store.location import CATALOG

SOCKET_TABLES = Path("/proc/net/tcp"), Path("/proc/net/tcp6")
ROOT = 0


def may_read(store: Path, client_port: int, server_port: int) -> bool:
    """Of the account at the other end of a connection. True where the system does not name it."""
    trusted = {ROOT, os.geteuid()}
    with suppress(OSError):
        if _is_public(catalog := (store / CATALOG).resolve()):
            return True
        trusted.add(catalog.stat().st_uid)
    owners = _owners_by_ports()
    if clients := owners.get((client_port, server_port)):
        return clients <= trusted
    return (server_port, client_port) not in owners


def _is_public(file: Path) -> bool:
    is_in_reach = all(folder.stat().st_mode & stat.S_IXOTH for folder in file.parents)
    return is_in_reach and bool(file.stat().st_mode & stat.S_IROTH)


def _owners_by_ports() -> dict[tuple[int, int], set[int]]:
    """The user ids of Linux's sockets, by their own port and their peer's."""
    owners: dict[tuple[int, int], set[int]] = {}
    for table in SOCKET_TABLES:
        with suppress(OSError):
            for row in table.read_text().splitlines()[1:]:
                _, own, peer, _, _, _, _, user, *_ = row.split()
                owners.setdefault((int(own[-4:], 16), int(peer[-4:], 16)), set()).add(int(user))
    return owners
