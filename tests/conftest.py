import os
import shutil
import signal
from contextlib import closing
from pathlib import Path

import pytest
from forking import Forker
from support import REPOSITORY, Cli, family, write_embedder, write_model

from statecache.errors import DownloadError
from statecache.retrieve.embedder import find_embedder
from statecache.settings import Settings

# Triton reads this as it is imported, which torch may do while the tests are still being collected.
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"

# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    """No setting or file of the user's reaches a test, except the models already downloaded."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(user_cache / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        for name in [name for name in os.environ if name.startswith("STATECACHE_")]:
            patch.delenv(name)
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or every command compiles afresh
        patch.setenv("STATECACHE_DEVICE", "cpu")
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama"), family("llama"))


@pytest.fixture(scope="session")
def tiny_embedder(tmp_path_factory, tiny_model):
    return write_embedder(tmp_path_factory.mktemp("embedder"), tiny_model)


@pytest.fixture(scope="session")
def forker():
    with closing(Forker()) as started:
        yield started


@pytest.fixture
def cli(tmp_path, tiny_model, forker):
    return Cli(tmp_path, tiny_model, forker=forker)


@pytest.fixture(scope="session")
def minilm():
    try:
        return find_embedder(Settings().embedder).folder
    except DownloadError:
        pytest.skip("the embedder cannot be downloaded")


@pytest.fixture(scope="session")
def public_data():
    folder = (REPOSITORY / os.environ.get("DATA", "data")).resolve()
    if not folder.is_dir():
        pytest.skip("no public data sets: set DATA")
    return folder
