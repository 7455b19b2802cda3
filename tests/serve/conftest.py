import json
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from support import Cli

NOTES = {
    "ferry.txt": "The ferry leaves the pier at dawn, and returns at dusk.",
    "boiler.txt": "The boiler is serviced every October by the keeper.",
    "birds.txt": "Puffins nest on the north cliff, beside the ferry pier.",
}


@dataclass
class Server:
    cli: Cli
    url: str

    def send(self, route, body=None, **headers):
        """Without waiting for the answer. `body` is JSON unless it is bytes."""
        connection = HTTPConnection(urlsplit(self.url).netloc, timeout=60)
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", route, data, named)
        return connection

    def __call__(self, route, body=None, status=200, **headers):
        connection = self.send(route, body, **headers)
        response = connection.getresponse()
        result = json.load(response)
        connection.close()
        assert response.status == status, result
        return result


@contextmanager
def _serving(cli, *options):
    with cli.start("serve", "--port", "0", "--json", "--threads", "1", *options) as process:
        try:
            yield Server(cli, json.loads(process.stdout.readline())["url"])
        finally:
            process.terminate()
        _, log = process.communicate(timeout=60)
    assert (process.returncode, "Traceback" in log) == (0, False), log


@pytest.fixture(scope="session")
def serving():
    return _serving


@pytest.fixture(scope="session")
def notes():
    return NOTES


@pytest.fixture(scope="session")
def server(tmp_path_factory, tiny_model, tiny_embedder, forker):
    """Shared, so no test may change its store."""
    cli = Cli(tmp_path_factory.mktemp("served"), tiny_model, embedder=tiny_embedder, forker=forker)
    cli.encode(NOTES)
    with _serving(cli) as started:
        yield started
