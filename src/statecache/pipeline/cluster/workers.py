"""The workers of a cluster: one for each GPU, or else for each core."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from statecache import __version__
from statecache.codec.packing import pack
from statecache.config import Settings
from statecache.errors import ClusterError
from statecache.model.state import zero_state
from statecache.pipeline.budget import Budget
from statecache.pipeline.cluster.actor import Actor
from statecache.pipeline.cluster.connection import connected
from statecache.pipeline.reader import Reader
from statecache.pipeline.setup import pin
from statecache.pipeline.workers import Embed, Keyed, Made, Read
from statecache.progress import Reporter, counted
from statecache.store.makeup import Pinned
from statecache.store.shard_files import size_of

if TYPE_CHECKING:
    from statecache.pipeline.cluster.pool import Pool

JOB_BYTES = 2**28  # of a job's states in float32, so that a large model's jobs have few chunks
MOST_JOB_CHUNKS = 32


class Cluster:
    """It connects when it is first given work."""

    def __init__(self, settings: Settings, budget: Budget, reporter: Reporter) -> None:
        self._settings, self._budget, self._reporter = settings, budget, reporter
        self._connection: ExitStack | None = None
        self._pool: Pool | None = None

    def embedding(self, pinned: Pinned, threads: int) -> Embed:
        return self._open("CPU", "open_embedder", pinned).map

    def reading(self, reader: Reader) -> Read:
        settings = reader.settings
        wants_cpu = {"cpu", "native", "int8"} & {
            settings.device,
            settings.backend,
            settings.precision,
        }
        resource = "CPU" if wants_cpu or not self._count("GPU") else "GPU"
        settings = replace(settings, threads=1, device="cpu" if resource == "CPU" else "auto")
        calibration = reader.calibration and reader.calibration.to_bytes()
        pool = self._open(resource, "open_model", pin(reader.model), settings, calibration)
        largest = pack(zero_state(reader.model.config, settings.chunk_tokens), "fp32")
        size = min(max(1, JOB_BYTES // size_of(largest)), MOST_JOB_CHUNKS)

        def read(texts: Iterable[Keyed]) -> Iterator[Made]:
            left = iter(texts)
            return pool.map(iter(lambda: list(islice(left, size)), []))

        return read

    def close(self) -> None:
        if self._connection:
            self._connection.close()  # which ends the actors

    def _count(self, resource: str) -> int:
        if self._connection is None:
            assert self._settings.ray
            self._connection = ExitStack()
            cores = self._settings.workers or self._settings.threads
            self._connection.enter_context(connected(self._settings.ray, cores))
        import ray

        return int(ray.cluster_resources().get(resource, 0))

    def _open(self, resource: str, opener: str, *arguments: object) -> "Pool":
        if not (count := self._count(resource)):
            raise ClusterError("the Ray cluster has no CPUs: add a node with `ray start`")
        count = min(count, self._settings.workers or count)
        import ray

        from statecache.pipeline.cluster.pool import Pool

        kind: Any = ray.remote(Actor).options(num_cpus=1, num_gpus=int(resource == "GPU"))
        shared = [*map(ray.put, (__version__, *arguments))]

        def start() -> tuple[Any, Any]:
            actor = kind.remote()
            return actor, getattr(actor, opener).remote(*shared)

        if self._pool:
            self._pool.close()
        self._reporter.note(f"starting {counted(count, 'worker')} on Ray")
        self._pool = Pool(start, count, self._budget, self._reporter)
        return self._pool
