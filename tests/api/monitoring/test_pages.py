"""The status page and /docs, in a real browser."""

import re
import shutil
import signal

import httpx
import pytest
import safetensors.torch
import torch
from playwright.sync_api import expect, sync_playwright

from hetero.api.dialects import dialect_of
from tests.api.monitoring.pipelines import MARKUP, UNWIELDY
from tests.api.support import one_module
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
# The example pipeline has no input that is a file, so there a raw body can only be its JSON.
FILES = {
    "application/x-safetensors": {"/v1": safetensors.torch.save({"x": torch.ones(2, 2)})},
    "application/octet-stream": {
        "/v1": b'{"inputs": {"x": [[1, 2]]}}',
        "/v2": b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]}',
    },
}
# The elements that reach beyond the screen or their own box, and texts that cross a drawn box.
SPILLED = """() => [...document.querySelectorAll("body *")].filter((element) => {
  const { left, right, top } = element.getBoundingClientRect();
  if (left < 0 || right > innerWidth) return true;
  if (element instanceof HTMLElement) return element.scrollWidth > element.clientWidth + 1;
  return element.matches("text") && [...element.parentNode.querySelectorAll("rect")].some((box) => {
    const edges = box.getBoundingClientRect();
    return edges.top < top && top < edges.bottom && right > edges.right;
  });
}).map((element) => element.outerHTML.slice(0, 200))"""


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


def card_of(page, name):
    return page.locator("section", has=page.get_by_role("heading", name=name, exact=True))


def figure_of(card, label):
    return card.locator("dt", has_text=label).locator("+ dd")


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


@pytest.mark.parametrize("path", ["/", "/docs"])
def test_there_is_one_way_in_and_out_for_both_pages(page, token, path):
    content, sign_out = page.locator("main > *"), page.get_by_role("button", name="Sign out")
    page.goto(path)
    sign_in(page, "wrong")
    expect(page.get_by_text("That token is wrong")).to_be_visible()
    expect(sign_out).to_be_hidden()
    sign_in(page, token)
    expect(content.first).to_be_visible()
    page.get_by_role("link", name="API").click()
    expect(page.locator(".opblock").first).to_be_visible()
    expect(page.get_by_role("button", name=re.compile("authoriz", re.I))).to_have_count(0)
    page.goto(path)
    sign_out.click()
    expect(page.get_by_label("This server needs its token")).to_be_visible()
    expect(content).to_have_count(0)
    assert page.evaluate("sessionStorage.length") == 0


def test_the_page_draws_the_pipeline_and_stays_live(page, token, run_digits):
    run_digits()
    page.goto("/")
    sign_in(page, token)
    card = card_of(page, "digits")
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


def test_a_refresh_keeps_scrolling_focus_selection_and_what_is_closed(
    page, server, token, run_digits
):
    page.set_viewport_size({"width": 360, "height": 400})
    page.goto("/")
    sign_in(page, token)
    card, other = card_of(page, "digits"), card_of(page, "marked-up")
    other.locator("summary").click()
    name = card.locator("svg text", has_text="encoded")
    name.dblclick()
    card.locator("summary").evaluate("summary => summary.focus({preventScroll: true})")
    place = name.bounding_box()
    calls = card.locator("table").first.locator("td").nth(2)
    before = int(calls.inner_text())

    run_digits()
    server.create(one_module("ReLU", name="above"))
    try:
        expect(card_of(page, "above")).to_be_attached()
        expect(calls).to_have_text(str(before + 1))
        assert name.bounding_box() == pytest.approx(place, abs=1)
    finally:
        server.http.delete("/v1/pipelines/above")
    expect(card_of(page, "above")).to_have_count(0)
    assert name.bounding_box() == pytest.approx(place, abs=1)
    expect(card.locator("summary")).to_be_focused()
    assert page.evaluate("getSelection().toString()") == "encoded"
    expect(other.locator("svg")).to_be_hidden()
    assert_live(page)


def test_a_selected_figure_holds_still_while_the_others_go_on(page, token, run_digits):
    page.goto("/")
    sign_in(page, token)
    rows = card_of(page, "digits").locator("table").first.locator("tr")
    held, live = (rows.nth(row).locator("td").nth(2) for row in (1, 2))
    before = int(held.inner_text())
    held.evaluate(
        "({firstChild: text}) => getSelection().setBaseAndExtent(text, 0, text, text.length)"
    )
    run_digits()
    expect(live).to_have_text(str(before + 1))
    assert page.evaluate("getSelection().toString()") == str(before)
    page.evaluate("getSelection().empty()")
    expect(held).to_have_text(str(before + 1))


def test_every_name_is_whole_and_nothing_spills_at_any_width(page, server, token):
    plan = server.create(UNWIELDY)["plan"]
    try:
        path = f"/v1/pipelines/{UNWIELDY['name']}/run"
        server.http.post(path, json={"inputs": {"x": [[1] * 4000]}}).raise_for_status()
        page.goto("/")
        sign_in(page, token)
        drawing = card_of(page, UNWIELDY["name"]).locator("svg")
        expect(drawing).to_be_visible()
        names = {module["name"] for module in UNWIELDY["modules"]}
        assert names <= set(drawing.locator("text").all_text_contents())
        assert len(plan["stages"]) > 2
        for width in (320, 390, 768, 1280):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate(SPILLED) == []
            assert drawing.bounding_box()["width"] > 0.8 * int(drawing.get_attribute("width"))
    finally:
        server.http.delete(f"/v1/pipelines/{UNWIELDY['name']}")


def test_figures_are_recent_and_show_the_share_of_errors(page, server, token):
    def run(*rows):
        for row in rows:
            server.http.post("/v1/pipelines/one/run", json={"inputs": {"x": [row]}})

    spec = one_module("ReLU", shape=(-1, 1))
    server.create(spec)
    try:
        page.goto("/")
        sign_in(page, token)
        card = card_of(page, "one")
        run([1, 2])
        expect(figure_of(card, "errors")).to_have_text("100%")
        expect(figure_of(card, "median")).to_have_text("–")
        run([1], [1], [1])
        expect(figure_of(card, "errors")).to_have_text("25%")
        expect(card).to_contain_text("1 with status 422")
        expect(card.locator("svg")).to_contain_text("ms, slowest")

        expect(card.locator("svg")).to_contain_text("no call has ended lately")
        expect(figure_of(card, "mean batch")).to_have_text("–")
        expect(card).not_to_contain_text(re.compile(r"\d ms|\d%|slowest|status 422"))

        run([1])
        replaced = spec | {"modules": [{"name": "y", "type": "Tanh"}]}
        server.http.put("/v1/pipelines/one", json=replaced).raise_for_status()
        expect(card.locator("svg")).to_contain_text("no call has ended lately")
        expect(card.locator("table").first.locator("td")).to_have_text(["0", "cpu", "4", "–", ""])
    finally:
        server.http.delete("/v1/pipelines/one")


def test_docs_can_call_the_server(page, token):
    page.goto("/docs")
    sign_in(page, token)
    expect(page.locator('[data-path="/v2/models/{name}/infer"]')).to_be_visible()
    operation = page.locator(".opblock-get", has=page.locator('[data-path="/v1/pipelines"]'))
    operation.locator(".opblock-summary-control").click()
    operation.get_by_role("button", name="Execute").click()
    expect(operation.locator(".live-responses-table")).to_contain_text('"digits"')
    assert token not in page.content()


def execute(page, operation, media_type, weights):
    """Press Execute, with nothing changed but the body's type and, if it asks for one, a file."""
    path = operation.locator("[data-path]").get_attribute("data-path")
    if media_type:
        operation.locator(".body-param-content-type select").select_option(media_type)
    if media_type in FILES:
        chosen = weights if path.endswith("/weights") else FILES[media_type][path[:3]]
        file = {"name": "body", "mimeType": media_type, "buffer": chosen}
        operation.locator("input[type=file]").set_input_files(file)
    if path == "/v1/audio/transcriptions":
        file = {"name": "clip.wav", "mimeType": "audio/wav", "buffer": b"RIFF"}
        operation.locator("input[type=file]").set_input_files(file)
    with page.expect_response(lambda response: "/static/" not in response.url) as sent:
        operation.get_by_role("button", name="Execute").click()
    response = sent.value
    if dialect_of(path) == "openai" and path != "/v1/models":  # it names a model to be served
        assert response.json()["error"]["code"] == "model_not_found", (path, response.text())
    else:
        assert response.ok, (path, media_type, response.text())
    assert response.request.headers.get("content-type", "").startswith(media_type or "")
    expect(operation.locator(".live-responses-table")).to_contain_text(str(response.status))


def press_every_example(page, server):
    """The page's order must do. Only Create's second body needs the name to be freed first."""
    operations, tried = page.locator(".opblock"), set()
    paths = server.http.get("/openapi.json").json()["paths"]
    expect(operations).to_have_count(sum(map(len, paths.values())))
    for operation in operations.all():
        path = operation.locator("[data-path]").get_attribute("data-path")
        method = operation.locator(".opblock-summary-method").inner_text().lower()
        bodies = paths[path][method].get("requestBody", {}).get("content", {})
        summary = operation.locator(".opblock-summary-control")
        summary.click()
        expect(operation.locator(".body-param-content-type option")).to_have_text(list(bodies))
        weights = server.http.get("/v1/pipelines/example/weights").content
        for number, media_type in enumerate(bodies or [None]):
            if number and "Create" in summary.inner_text():
                server.http.delete("/v1/pipelines/example").raise_for_status()
            execute(page, operation, media_type, weights)
            for name in list(bodies.get(media_type, {}).get("examples", ()))[1:]:
                choice = operation.locator(".opblock-section-request-body .examples-select select")
                choice.select_option(name)
                execute(page, operation, media_type, weights)
        tried.update(bodies)
        summary.click()
    assert tried == {"application/json", "application/yaml", "multipart/form-data", *FILES}
    assert server.http.get("/v1/pipelines/example").status_code == 404


def test_each_untouched_example_works_in_order(page, server, token):
    page.goto("/docs")
    sign_in(page, token)
    press_every_example(page, server)


@pytest.mark.slow
def test_docs_ask_for_nothing_if_there_is_no_token(browser):
    with Server("--in-process") as server, browser.new_page() as page:
        page.goto(f"{server.url}/docs")
        operation = page.locator(".opblock", has_text="Create")
        operation.locator(".opblock-summary-control").click()
        execute(page, operation, "application/json", None)
        expect(page.get_by_role("button", name="Sign out")).to_be_hidden()
