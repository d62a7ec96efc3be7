"""Imports what is slow to import, and forks a twin for each stand-in.

It has no thread but OpenBLAS's, which survive a fork, and it never computes. Ray is left to the
twins, because it reads its settings on import.
"""

import contextlib
import gc
import importlib
import io
import marshal
import os
import resource
import runpy
import select
import shutil
import signal
import socket
import sys
import tempfile
from pathlib import Path

from sitecustomize import circumstances

PRELOADED = (
    *("torch", "torch._dynamo", "safetensors.torch", "numpy.random"),
    *("transformers.modeling_utils", "transformers.models.auto.modeling_auto"),
    *("transformers.models.auto.tokenization_auto", "transformers.processing_utils"),
    *("starlette", "google.protobuf.descriptor_pool", "requests", "rich.progress", "typer", "yaml"),
)
FOLDER = Path(os.environ["TESTS_FORK_SERVER"])
OWNER = sys.stdin


def preload():
    gc.disable()
    for name in PRELOADED:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    gc.freeze()
    gc.enable()


def serve(listener):
    """Returns only in a twin, with its stand-in's request and streams."""
    own, served = circumstances(), {}
    if OWNER in select.select([OWNER, listener], [], [])[0]:
        end()
    preload()
    while True:
        ready, _, _ = select.select([OWNER, listener, *served], [], [], 0.02 if served else None)
        for stand_in, (pid, twin) in list(served.items()):
            is_gone = stand_in in ready or OWNER in ready
            if is_gone if twin == pid else reap(twin, stand_in, is_gone):
                (FOLDER / str(pid)).unlink(missing_ok=True)
                del served[stand_in]
                stand_in.close()
        if OWNER in ready:
            end()
        if listener not in ready:
            continue
        stand_in, _ = listener.accept()
        request, streams = read_request(stand_in)
        if request is None:
            stand_in.close()
        else:
            pid = request["pid"]
            twin = os.fork() if request["circumstances"] == own else pid
            if twin == 0:
                for each in (listener, stand_in, *served):
                    each.close()
                return request, streams
            served[stand_in] = pid, twin
            with contextlib.suppress(FileExistsError):  # pids of another namespace may repeat
                (FOLDER / str(pid)).symlink_to(str(twin))
            tell(stand_in, twin)
        for stream in streams:
            os.close(stream)


def end():
    shutil.rmtree(FOLDER, ignore_errors=True)  # its owner may have been killed
    os._exit(0)


def reap(twin, stand_in, must_end):
    """Whether the twin has ended, which its stand-in is then told."""
    if must_end:
        os.kill(twin, signal.SIGKILL)
    has_ended, status = os.waitpid(twin, 0 if must_end else os.WNOHANG)
    if has_ended:
        tell(stand_in, os.waitstatus_to_exitcode(status))
    return has_ended


def read_request(stand_in):
    """None in place of the request, if the stand-in has died."""
    streams = []
    with contextlib.suppress(EOFError, OSError), stand_in.makefile("rb") as file:
        _, streams, _, _ = socket.recv_fds(stand_in, 1, 3)
        return marshal.load(file), streams
    return None, streams


def tell(stand_in, number):
    with contextlib.suppress(OSError):
        stand_in.sendall(b"%d\n" % number)


def take_the_place_of(request, streams):
    os.setsid()
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    os.sched_setaffinity(0, request["cores"])
    for kind, limits in request["limits"].items():
        resource.setrlimit(kind, limits)
    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = output(1, "strict")
    sys.stderr = sys.__stderr__ = output(2, "backslashreplace")
    sys.path[:] = request["path"]
    importlib.invalidate_caches()
    tempfile.tempdir = None
    if threads := os.environ.get("OMP_NUM_THREADS"):  # as under a Ray job
        sys.modules["torch"].set_num_threads(int(threads))
    sys.modules["torch"].seed()  # or all twins would draw the same numbers
    sys.modules["numpy"].random.seed()


def output(number, errors):
    is_unbuffered = bool(os.environ.get("PYTHONUNBUFFERED"))
    return io.TextIOWrapper(
        open(number, "wb", 0 if is_unbuffered else -1, closefd=False),
        errors=errors,
        line_buffering=number == 2 or os.isatty(number),
        write_through=is_unbuffered,
    )


def run(arguments):
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).parent))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    request, streams = serve(socket.socket(fileno=int(sys.argv[1])))
    take_the_place_of(request, streams)
    run(request["arguments"])
