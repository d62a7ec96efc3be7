"""Makes this process a stand-in, if it is a Ray worker or a `hetero` command.

Every Python that the tests start imports this, so it imports little itself.
"""

import os
import sys

# Python, the loader or a library that the server has imported reads these only once.
_READ_EARLY = (
    *("GLIBC_", "GOMP_", "HF_", "LD_", "MALLOC_", "OMP_", "THP_", "TORCH_"),
    *("PYTHONHASHSEED", "PYTHONWARNINGS", "TRANSFORMERS_"),
)


def circumstances():
    """What a fork cannot take on. A process that differs from the server in it starts fresh."""
    namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "net", "pid")]
    variables = {name: value for name, value in os.environ.items() if name.startswith(_READ_EARLY)}
    variables.pop("OMP_NUM_THREADS", None)  # which a twin tells torch itself
    return sys.prefix, os.getuid(), namespaces, variables


def _is_wanted():
    wanted, arguments = os.environ.get("TESTS_FORK"), sys.orig_argv[1:]
    if "TESTS_FORK_SERVER" not in os.environ or wanted == "nothing" or not arguments:
        return False
    is_command = arguments[:2] == ["-m", "hetero"] or arguments[0].endswith("/bin/hetero")
    return arguments[0].endswith("/default_worker.py") or (is_command and wanted == "commands")


def _stand_in():
    import contextlib
    import marshal
    import resource
    import signal
    import socket

    limits = [resource.RLIMIT_NOFILE, resource.RLIMIT_FSIZE, resource.RLIMIT_AS]
    request = {
        "pid": os.getpid(),
        "circumstances": circumstances(),
        "arguments": sys.orig_argv[1:],
        "environment": dict(os.environ),
        "folder": os.getcwd(),
        "path": sys.path,
        "cores": os.sched_getaffinity(0),
        "limits": {kind: resource.getrlimit(kind) for kind in limits},
        "blocked": list(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, []))),
    }
    with socket.socket(socket.AF_UNIX) as server, server.makefile("rb") as answers:
        server.connect(os.environ["TESTS_FORK_SERVER"] + "/socket")
        socket.send_fds(server, [b"\n"], [0, 1, 2])
        server.sendall(marshal.dumps(request))
        twin = int(answers.readline())
        if twin == os.getpid():
            server.detach()  # it stays open, which tells the server that this process lives
            return

        def pass_on(number, _):
            with contextlib.suppress(ProcessLookupError):
                os.kill(twin, number)

        passed_on = signal.SIGHUP, signal.SIGINT, signal.SIGTERM
        for number in passed_on:
            signal.signal(number, pass_on)
        status = int(answers.readline() or -signal.SIGKILL)
    if status < 0:
        if -status in passed_on:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status % 256)


if _is_wanted():
    _stand_in()
