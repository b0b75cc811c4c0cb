"""The live page, in a real browser."""

import json
import os
import shutil
import signal

import httpx
import psutil
import pytest
from selenium import webdriver
from selenium.webdriver import Keys

from benchmarks import servers
from tests import tiny as models
from tests.waiting import eventually

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=\"document.title='broken'\"><b>bold</b>"
QUIET = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync"""


SAYING = f"See `x`:\n```html\n{MARKUP}\n```\n{MARKUP}\n"
# It notes each chat that the page sends. While `window.script` is set, the test writes the reply's events itself.
TAP = """
const plain = window.fetch;
window.sent = [];
window.fetch = (url, options) => {
  if (!String(url).endsWith("chat/completions")) return plain(url, options);
  window.sent.push(JSON.parse(options.body));
  if (!window.script) return plain(url, options);
  const start = (stream) => {
    window.emit = (event) => stream.enqueue(new TextEncoder().encode(`data: ${JSON.stringify(event)}\\n\\n`));
    options.signal.onabort = () => stream.error(options.signal.reason);
  };
  return Promise.resolve(new Response(new ReadableStream({ start })));
};
"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not shutil.which("chromedriver") and not os.environ.get("CI"):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    options.set_capability("goog:loggingPrefs", {"performance": "ALL"})
    for argument in [*QUIET.split(), "--window-size=1200,700", f"--user-data-dir={tmp_path_factory.mktemp('profile')}"]:
        options.add_argument(argument)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Whatever it reads, its model says SAYING twice."""
    folder = tmp_path_factory.mktemp("sayer")
    tokenizer = models.tokenizer()
    model = models.build("llama")
    tokenizer.add_tokens([SAYING])
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[:] = layer.mlp.down_proj.weight[:] = 0
    model.model.embed_tokens.weight[:] = 1
    model.lm_head.weight[:] = 0
    model.lm_head.weight[tokenizer.convert_tokens_to_ids(SAYING)] = 1
    model.generation_config.max_new_tokens = 2
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    settings = {"MODEL": folder, "NAME": "<i>model</i>", "API_KEYS": "key", "ADMIN_KEY": "admin", "MAX_CONTEXT": 96}
    with servers.bentoml(**{f"BENTOBELT_{name}": value for name, value in settings.items()}) as server:
        server.folder = folder
        yield server


class Page:
    def __init__(self, browser):
        self.browser = browser
        self.run = browser.execute_script

    def __getitem__(self, selector):
        return self.browser.find_element("css selector", selector)

    def texts(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].map((each) => each.textContent)", selector)

    def ask(self, *keys):
        self["#message"].send_keys(*keys, Keys.ENTER)

    def ask_and_wait(self, *keys):
        self.ask(*keys)
        eventually(self["#send"].is_enabled)

    def emit(self, **delta):
        self.run("emit(arguments[0])", {"choices": [{"delta": delta}]})

    def history(self):
        return [message["content"] for message in self.run("return sent.at(-1).messages")]


@pytest.fixture(scope="module")
def opened(browser, served):
    page = Page(browser)
    browser.get(served.url)
    eventually(lambda: "needs an API key" in page["#notice"].text)
    page["#key"].send_keys("wrong", Keys.ENTER)
    eventually(lambda: "key is wrong" in page["#notice"].text)
    page["#key"].clear()
    page["#key"].send_keys("key", Keys.ENTER)
    eventually(page["#chat"].is_displayed)
    page.run(TAP)
    return page


@pytest.fixture
def page(opened):
    opened["#restart"].click()
    eventually(opened["#send"].is_enabled)
    opened.run("window.script = false; document.querySelector('#message').value = ''")
    return opened


def test_several_lines_are_sent_code_is_set_apart_and_html_stays_text(page):
    page.ask_and_wait("<u>one</u>", Keys.SHIFT, Keys.ENTER, Keys.NULL, "two")
    assert page.history() == page.texts(".user") == ["<u>one</u>\ntwo"]
    assert page.run("return sent.at(-1).temperature") == 0.2
    assert page.texts(".assistant code") == ["x", MARKUP] * 2
    assert "`" not in page["#log"].text
    assert (page.browser.title, page.texts("img, b, u, i")) == ("bentobelt", [])
    name, state, memory, precision, _ = page.texts("#models td")
    assert (name, state, memory[-2:], precision) == ("<i>model</i>", "loaded", "MB", "float32")
    assert "max_running" in page.texts("#reasons dd")[0]


def test_a_full_context_leaves_out_the_oldest_turns_and_shows_which(page):
    for letter in "abc":
        page.ask_and_wait(letter * 30)
    assert page.texts(".dropped .user") == ["a" * 30]
    assert page.history() == ["b" * 30, SAYING * 2, "c" * 30]
    page.ask_and_wait("d" * 99)
    assert "the context is 96 tokens" in page["#remark"].text
    assert (page["#message"].get_property("value"), page.texts(".dropped .user")) == ("d" * 99, ["a" * 30])


def test_enter_does_not_stop_an_answer_and_after_a_stop_or_an_error_the_screen_is_the_history(page):
    page.run("window.script = true")
    page.ask("first")
    page.emit(reasoning="hm")
    page.emit(content="half")
    page.ask("second")
    page.emit(content=" more")
    eventually(lambda: page.texts(".assistant .text") == ["half more"])
    assert (page.texts(".assistant details p"), page[".assistant details p"].is_displayed()) == (["hm"], False)
    page["#stop"].click()
    eventually(page["#send"].is_enabled)
    page.ask()
    page.emit(content="broken")
    page.run("emit({error: {message: 'it failed'}})")
    eventually(lambda: page["#remark"].text == "it failed")
    page.ask("never answered")
    page["#stop"].click()
    eventually(page["#send"].is_enabled)
    page.ask(", and again")
    assert page.history() == page.texts("#log .text")
    assert page.history() == ["first", "half more", "second", "broken", "never answered, and again"]


def test_the_view_follows_an_answer_only_for_a_reader_at_its_end_and_errors_stay_in_sight(page):
    def grow():
        lines = len(page.texts("#log pre"))
        page.emit(content="```\n" + "line\n" * 60 + "```\n")
        eventually(lambda: len(page.texts("#log pre")) > lines)
        return page["#log"].get_property("scrollTop")

    page.run("window.script = true")
    page.ask("tell")
    assert 0 < grow() < grow()
    page.run("document.querySelector('#log').scrollTop = 40")
    assert grow() == 40
    page.run("emit({error: {message: 'it failed'}})")
    eventually(lambda: page["#remark"].text)
    assert page.run("return document.querySelector('#remark').getBoundingClientRect().bottom < innerHeight")


def test_no_rate_is_negative_when_counters_start_anew(page):
    rates = page.browser.execute_async_script("""
        const { Samples } = await import("/live/samples.js");
        const samples = new Samples();
        [[50, "a"], [70, "a"], [90, "b"], [4, "b"], [9, "b"]].forEach(([output_tokens, run], seconds) => {
          samples.add([{ output_tokens, waiting: {} }], run, seconds);
        });
        arguments[0](samples.series("speed")[0][1]);
    """)
    assert rates == [0, 20, 0, 0, 5]


def test_the_list_of_models_follows_the_server_and_a_frozen_one_is_told_from_one_that_has_gone(page, served):
    fields = {"model": str(served.folder), "name": "second"}
    httpx.post(f"{served.url}/admin/add", json=fields, headers={"x-api-key": "admin"}, timeout=120).raise_for_status()
    eventually(lambda: page.texts("#model option") == ["<i>model</i>", "second"])
    workers = psutil.Process(served.process.pid).children()
    try:
        for worker in workers:
            worker.send_signal(signal.SIGSTOP)
        eventually(lambda: "frozen" in page["#notice"].text)
    finally:
        for worker in workers:
            worker.send_signal(signal.SIGCONT)
    eventually(lambda: not page["#notice"].text)

    assert "default-src 'self'" in httpx.get(f"{served.url}/swagger").headers["content-security-policy"]
    events = [json.loads(entry["message"])["message"] for entry in page.browser.get_log("performance")]
    asked = [event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"]
    assert {url.startswith(served.url) for url in asked if url.startswith("http")} == {True}

    served.process.terminate()
    eventually(lambda: "cannot be reached" in page["#notice"].text)
