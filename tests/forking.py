"""The command line in a process of its own, forked from one that has already done the imports.

They take most of a short command's time, and the tests run a thousand commands.
"""

import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path

STREAMS = ("stdin", "stdout", "stderr")
TIMEOUT_S = 300
LIBRARY_SETTINGS = {"OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}  # read on import
IMPORTED = """api cli.query cli.encode query.query ingest.encode
    ingest.workers ingest.store_config maintain.repair maintain.status
    engine.native.engine corpus.chunker store.nearest"""


class Forker:
    def __init__(self, **environment):
        self._server = subprocess.Popen(
            [sys.executable, __file__],
            env=os.environ | LIBRARY_SETTINGS | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, arguments, folder, environment, stdin=None):
        arguments = list(map(os.fsdecode, arguments))
        with tempfile.TemporaryDirectory() as streams:
            Path(streams, "stdin").write_text(stdin or "", "utf-8")
            request = json.dumps([arguments, str(folder), environment, streams])
            print(request, file=self._server.stdin, flush=True)
            exit_code = int(self._server.stdout.readline())
            output = (Path(streams, name).read_text("utf-8") for name in STREAMS[1:])
            return subprocess.CompletedProcess(arguments, exit_code, *output)

    def close(self):
        self._server.communicate()


def serve():
    for module in IMPORTED.split():
        with suppress(ImportError):  # the C++ may not be built
            import_module(f"statecache.{module}")
    for library in ("faiss", "onnxruntime", "ml_dtypes"):
        import_module(library)
    import_module("chardet").detect(b"caf\xe9 au lait")  # loads its tables
    gc.freeze()
    for request in sys.stdin:
        if not (child := os.fork()):
            become_command(*json.loads(request))
        os.write(1, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def become_command(arguments, folder, environment, streams):
    for descriptor, name in enumerate(STREAMS):
        os.dup2(os.open(Path(streams, name), os.O_RDWR | os.O_CREAT), descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    signal.alarm(TIMEOUT_S)
    sys.argv[1:] = arguments
    try:
        runpy.run_module("statecache", run_name="__main__")
    except SystemExit as ending:
        sys.stdout.flush()
        os._exit(ending.code)  # tidying up would copy every page of the server


if __name__ == "__main__":
    serve()
