import json
import re
import subprocess
import sys
import textwrap

import pytest

from tests.server import ROOT, Server, wait_until

SHORT_PROGRAM = """
import datetime, logging, sys
from hetero.api.monitoring.logs import configure_logging, current_request_id, log_writer

configure_logging("info", sys.argv[1])
current_request_id.set("seven")
logging.getLogger("hetero.part").debug("unheard")
try:
    raise ValueError("the cause")
except ValueError:
    logging.getLogger("hetero.part").exception("failed on \\ud800")
event = {"time": datetime.datetime.now(datetime.UTC), "level": "info", "logger": "hetero.requests"}
event |= {"message": "request", "request_id": "seven", "path": "/a\\nforged", "duration_ms": 250.0}
log_writer.enqueue(event)
"""


def events_of(server, request_id):
    lines = [line for line in server.log.splitlines() if request_id in line]
    return [json.loads(line) for line in lines]


@pytest.mark.slow
def test_each_request_has_an_id_and_a_line(server, run_digits, token):
    first, second = (run_digits().headers["X-Request-Id"] for _ in range(2))
    assert first != second
    (event,) = wait_until(lambda: events_of(server, second))
    assert event["duration_ms"] > 0
    assert {"method": "POST", "path": "/v1/pipelines/digits/run"}.items() <= event.items()
    assert {"level": "info", "status": 200, "request_id": second}.items() <= event.items()
    assert token not in server.log


@pytest.mark.slow
def test_a_clients_id_is_kept_even_on_a_refusal(server):
    headers = {"X-Request-Id": "from-the-client", "Authorization": "none"}
    assert server.http.get("/metrics", headers=headers).headers["X-Request-Id"] == "from-the-client"
    assert wait_until(lambda: events_of(server, "from-the-client"))[0]["status"] == 401


@pytest.mark.parametrize("given", ["two words", "x" * 129, ""])
@pytest.mark.slow
def test_an_ill_formed_id_is_replaced(run_digits, given):
    assert run_digits(headers={"X-Request-Id": given}).headers["X-Request-Id"] not in (given, "")


@pytest.mark.slow
def test_health_checks_that_pass_stay_out_of_the_log(server, run_digits):
    quiet = server.http.get("/healthz").headers["X-Request-Id"]
    later = run_digits().headers["X-Request-Id"]
    wait_until(lambda: events_of(server, later))
    assert not events_of(server, quiet)


@pytest.mark.slow
def test_a_request_just_before_a_stop_has_its_line():
    with Server("--log-format", "json") as server:
        last = server.http.get("/v1/pipelines").headers["X-Request-Id"]
        assert server.stop() == 0 and events_of(server, last)


def log_of_short_program(log_format):
    command = [sys.executable, "-c", SHORT_PROGRAM, log_format]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    return finished.stderr.splitlines()


def test_every_event_is_one_json_line_and_the_last_is_written_at_exit():
    failure, request = map(json.loads, log_of_short_program("json"))
    assert (failure["level"], failure["request_id"]) == ("error", "seven")
    assert failure["traceback"].endswith("ValueError: the cause")
    assert (request["path"], request["duration_ms"]) == ("/a\nforged", 250)


def test_a_path_cannot_forge_a_line_of_text():
    last = log_of_short_program("text")[-1]
    assert "request_id=seven" in last
    assert "/a\\nforged" in last


TROUBLED_PROGRAM = """
import logging, os, sys
from hetero.api.monitoring import logs

logs._MOST_UNWRITTEN = 1000
logs.log_writer = logs.LogWriter()
logs.configure_logging("info")
log = logging.getLogger("hetero.part")
"""


def start_troubled(steps):
    command = [sys.executable, "-c", TROUBLED_PROGRAM + textwrap.dedent(steps)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, cwd=ROOT, text=True, **pipes)


def test_the_log_outlasts_a_full_disk_and_says_what_it_lost():
    program = start_troubled("""
        pipe = os.dup(2)
        os.dup2(os.open("/dev/full", os.O_WRONLY), 2)
        log.info("lost")
        logs.log_writer.flush()
        os.dup2(pipe, 2)
        log.info("kept")
    """)
    notice, kept = (json.loads(line)["message"] for line in program.communicate()[1].splitlines())
    assert "1 lines of this log were lost" in notice and "No space left" in notice
    assert kept == "kept"


@pytest.mark.parametrize("blocking", [True, False])
def test_a_reader_that_falls_behind_holds_nobody_up_and_is_told_what_it_missed(blocking):
    program = start_troubled(f"""
        os.set_blocking(2, {blocking})
        for number in range(5000):
            log.warning("%d", number)
        print("not held up", flush=True)
        input()
    """)
    assert program.stdout.readline() == "not held up\n"
    messages = []
    while "4999" not in messages[-1:]:
        messages.append(json.loads(program.stderr.readline())["message"])
    program.communicate("\n")
    lost = re.findall(r"up to ([\d,]+) lines .*? fell behind", " ".join(messages))
    assert lost
    assert sum(map(str.isdigit, messages)) + sum(int(n.replace(",", "")) for n in lost) >= 5000
