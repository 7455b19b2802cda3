"""Reaching a Ray cluster, or starting one that only this machine can reach."""

import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from ipaddress import ip_address
from urllib.parse import urlsplit

from statecache.errors import ClusterError, UsageError

LOCAL = "local"
PATIENCE_S = 5


def check_address(address: str) -> bool:
    """Without Ray, which would retry for minutes. Returns whether it is a loopback address."""
    if find_spec("ray") is None:
        raise UsageError("--ray needs Ray: install statecache's extra `ray`")
    if address == LOCAL:
        return True
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port) or parts.netloc != address:
        raise UsageError(f"--ray cannot be {address!r}: give {LOCAL}, or the head node's HOST:PORT")
    try:
        with socket.create_connection((host, port), PATIENCE_S) as head:
            return ip_address(head.getpeername()[0]).is_loopback
    except OSError as error:
        raise _no_cluster(address, error.strerror or error) from error


@contextmanager
def connected(address: str, cores: int) -> Iterator[None]:
    """`cores` is for a local cluster."""
    # Ray reads these as it is imported.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "1")
    os.environ.setdefault("RAY_py_gcs_connect_timeout_s", str(PATIENCE_S))
    if check_address(address):
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, it means loopback
    from unittest.mock import patch

    import ray
    from ray._private.node import Node

    cpus, on_sigterm = cores if address == LOCAL else None, signal.getsignal(signal.SIGTERM)
    try:
        # Even with the dashboard and statistics off, that server asks cloud metadata addresses.
        with patch.object(Node, "start_api_server"):
            ray.init(address, num_cpus=cpus, logging_level=logging.CRITICAL, log_to_driver=False)
    except Exception as error:  # Ray has no common class for these
        raise _no_cluster(address, str(error).strip().partition("\n")[0]) from error
    try:
        with suppress(ValueError):  # off the main thread, where Ray has not replaced it either
            signal.signal(signal.SIGTERM, on_sigterm)
        yield
    finally:
        ray.shutdown()


def _no_cluster(address: str, reason: object) -> ClusterError:
    return ClusterError(
        f"no Ray cluster answers at {address} ({reason}): check the address, and that "
        "`ray start` has run on this machine too"
    )
