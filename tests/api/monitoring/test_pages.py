"""The status page and /docs, in a real browser."""

import re
import shutil
import signal

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.api.monitoring.pipelines import MARKUP
from tests.server import Server

QUIET_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET_FLAGS)


@pytest.fixture
def page(browser, server):
    """A tab that must ask no other host for anything, and raise no error or dialog."""
    page = browser.new_page(base_url=server.url)
    page.set_default_timeout(60_000)
    addresses, messages, faults = [], [], []
    page.on("request", lambda request: addresses.append(request.url))
    page.on("console", lambda message: messages.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    yield page
    page.close()
    assert addresses
    assert [url for url in addresses if not url.startswith((f"{server.url}/", "data:"))] == []
    assert [message for message in messages if "Content Security Policy" in message] == []
    assert faults == []


def sign_in(page, token):
    page.get_by_label("This server needs its token").fill(token)
    page.get_by_role("button", name="Continue").click()


def test_nothing_shows_without_the_token(server):
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        for path in ("/", "/docs"):
            assert "digits" not in stranger.get(path).raise_for_status().text
        for path in ("/status", "/openapi.json"):
            assert stranger.get(path).status_code == 401


def test_a_wrong_token_is_asked_for_again(page, token):
    page.goto("/")
    sign_in(page, "wrong")
    expect(page.get_by_text("That token is wrong")).to_be_visible()
    expect(page.locator("main")).to_be_empty()
    sign_in(page, token)
    expect(page.get_by_role("heading", name="digits")).to_be_visible()


def test_the_page_draws_the_pipeline_and_stays_live(page, token, run_digits):
    run_digits()
    page.goto("/")
    sign_in(page, token)
    card = page.locator("section", has=page.get_by_role("heading", name="digits"))
    drawing = card.locator("svg")
    for words in ("scaled", "encoded", "float64 → float32", "ms, slowest"):
        expect(drawing).to_contain_text(words)
    fills = drawing.locator("rect[stroke]").evaluate_all(
        "all => all.map(r => r.getAttribute('fill'))"
    )
    assert len(set(fills)) == 3  # the caller, the CPU and the GPU
    expect(card.locator("progress.slowest")).to_have_count(1)

    calls = card.locator("table").first.locator("td").nth(2)
    before = int(calls.inner_text())
    run_digits()
    expect(calls).to_have_text(str(before + 1))


def test_names_stay_text(page, token):
    page.goto("/")
    sign_in(page, token)
    expect(page.locator("main")).to_contain_text(MARKUP)
    expect(page.locator("main img")).to_have_count(0)


def test_the_page_says_when_it_is_stale(page, token):
    page.goto("/")
    sign_in(page, token)
    page.route("**/status", lambda route: route.abort())
    expect(page.get_by_role("status")).to_contain_text("Not live")
    page.unroute("**/status")
    expect(page.get_by_role("status")).to_be_empty()


def assert_stale(page, words):
    expect(page.get_by_role("status")).to_contain_text(re.compile(words))
    expect(page.locator("main")).to_have_css("filter", "grayscale(1)")
    expect(page.locator(".state").first).to_have_text("unknown")
    expect(page.locator(".state.ready")).to_have_count(0)


def assert_live(page):
    expect(page.locator(".state.ready").first).to_have_text("ready")
    expect(page.locator("main")).to_have_css("filter", "none")
    expect(page.get_by_role("status")).to_be_empty()


def test_a_frozen_server_is_not_shown_as_ready(page, server, token):
    page.goto("/")
    sign_in(page, token)
    assert_live(page)
    server.process.send_signal(signal.SIGSTOP)
    try:
        assert_stale(page, r"unreachable since .*\d:\d\d.*does not answer")
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert_live(page)


@pytest.mark.long
def test_a_stopped_server_is_unreachable_since_one_moment(browser):
    token = "пароль-密码"
    with Server(env={"HETERO_TOKEN": f"{token}\n"}) as server, browser.new_page() as page:
        page.goto(server.url)
        sign_in(page, token)
        expect(page.get_by_text("No pipelines yet")).to_be_visible()
        server.stop()
        notice = page.get_by_role("status")
        expect(notice).to_contain_text(re.compile("unreachable since .*connection failed"))
        expect(page.locator("main")).to_have_css("filter", "grayscale(1)")
        first = notice.inner_text()
        for _ in range(2):
            page.wait_for_event("requestfailed")
        assert notice.inner_text() == first


def test_a_page_that_a_selection_holds_still_says_so(page, token):
    page.goto("/")
    sign_in(page, token)
    page.get_by_role("heading", name="digits").select_text()
    assert_stale(page, "paused since .*text is selected")
    page.evaluate("getSelection().empty()")
    assert_live(page)


def test_docs_can_call_the_server(page, token):
    page.goto("/docs")
    sign_in(page, token)
    expect(page.locator('[data-path="/v2/models/{name}/infer"]')).to_be_visible()
    operation = page.locator(".opblock-get", has=page.locator('[data-path="/v1/pipelines"]'))
    operation.locator(".opblock-summary-control").click()
    operation.get_by_role("button", name="Execute").click()
    expect(operation.locator(".live-responses-table")).to_contain_text('"digits"')
