"""What runs in a worker's process. It opens the models by itself, and never the store."""

import os
import socket
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from statecache import __version__
from statecache.arrays import Floats
from statecache.codec.calibration import Calibration
from statecache.config import Settings
from statecache.errors import IncompatibleError
from statecache.model.folder import find_model, open_model
from statecache.pipeline.reader import Reader
from statecache.pipeline.workers import Keyed, Made, Page, ThisProcess
from statecache.retrieve.embedder import find_embedder
from statecache.store.makeup import Pinned


class Actor:
    """After one of the `open` methods, `work` does that kind of work.

    A model is looked for in the driver's folder, which a node may share, and else by its name.
    """

    _work: Callable[[Any], Iterable[Any]]

    def open_embedder(self, version: str, pinned: Pinned) -> None:
        name = pinned.folder if os.path.isdir(pinned.folder) else pinned.name
        found = find_embedder(name, pinned.digest)
        _require_same(version, pinned, found.digest)
        embed = ThisProcess().embedding(found, threads=1)
        self._work = lambda page: embed([page])

    def open_model(
        self, version: str, pinned: Pinned, settings: Settings, calibration: bytes | None
    ) -> None:
        is_shared = os.path.isdir(pinned.folder)
        model = (
            open_model(Path(pinned.folder), pinned.name) if is_shared else find_model(pinned.name)
        )
        _require_same(version, pinned, model.digest)
        reader = Reader(model, settings)
        reader.calibration = Calibration.from_bytes(calibration) if calibration else None
        read = ThisProcess().reading(reader)
        # As plain dicts, or each state would take its calibration along.
        self._work = lambda texts: (it._replace(packed=dict(it.packed)) for it in read(texts))

    def work(self, job: Page | list[Keyed]) -> list[dict[int, Floats]] | list[Made]:
        return list(self._work(job))


def _require_same(version: str, pinned: Pinned, digest: str) -> None:
    worker = f"a worker on {socket.gethostname()}"
    if version != __version__:
        raise IncompatibleError(f"{worker} has statecache {__version__}: install {version} there")
    if digest != pinned.digest:
        raise IncompatibleError(
            f"{worker} has another model as {pinned.name} than the store's: copy the store's to "
            f"{pinned.folder} on every node"
        )
