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
from selenium.webdriver.support.select import Select

from benchmarks import servers
from tests import tiny as models
from tests import vision
from tests.names import EMBEDDER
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
# The least contrast of any text, by WCAG's formula, with what lies behind it and every opacity above it.
CONTRAST = """
const channels = (colour) => [...colour.match(/[\\d.]+/g).map(Number), 1].slice(0, 4);
const over = (under, ink, share = 1) => under.map((each, i) => each + (ink[i] - each) * ink[3] * share);
const linear = (value) => (value / 255 <= 0.04045 ? value / 255 / 12.92 : ((value / 255 + 0.055) / 1.055) ** 2.4);
const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
const ratios = [];
for (const node of document.querySelectorAll("body :not(option, :disabled)")) {
  const hasText = [...node.childNodes].some((each) => each.nodeType === Node.TEXT_NODE && each.data.trim());
  if (!node.checkVisibility() || !(hasText || node.placeholder || node.tagName === "CANVAS")) continue;
  const layers = [];
  for (let each = node; each; each = each.parentElement) layers.unshift(getComputedStyle(each));
  const page = matchMedia("(prefers-color-scheme: dark)").matches ? [18, 18, 18] : [255, 255, 255];
  const ground = layers.reduce((under, style) => over(under, channels(style.backgroundColor)), page);
  const opacity = layers.reduce((share, style) => share * style.opacity, 1);
  const ink = over(ground, channels(getComputedStyle(node, node.placeholder ? "::placeholder" : null).color), opacity);
  ratios.push([Math.max(light(ink), light(ground)) / Math.min(light(ink), light(ground)), node.outerHTML.slice(0, 60)]);
}
return ratios.sort((a, b) => a[0] - b[0])[0];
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
    chat = json.dumps([{"model": str(folder), "name": "<i>model</i>"}])
    settings = {"MODEL": EMBEDDER, "EXTRA_MODELS": chat, "API_KEYS": "key", "ADMIN_KEY": "admin", "MAX_CONTEXT": 96}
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

    def choose(self, name):
        Select(self["#model"]).select_by_value(name)

    def plots(self):
        return self.run("return [...document.querySelectorAll(':not([hidden]) > canvas')].map((c) => c.parentNode.id)")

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
    name, state, memory, precision, *_ = page.texts("#models tr:nth-child(3) td")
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


def test_rates_come_from_counters_and_no_line_crosses_an_outage_or_a_restart(page):
    runs = page.browser.execute_async_script("""
        const { Samples } = await import("/live/samples.js");
        const samples = new Samples();
        const add = (time, output_tokens, run) => samples.add({ name: "m", totals: { output_tokens } }, [], run, time);
        [[0, 50, "a"], [1, 70, "a"], [3, 90, "a"], [4, 4, "b"], [5, 9, "b"]].forEach((each) => add(...each));
        samples.interrupt();
        [[7, 99, "b"], [8, 100, "b"], [60, 900, "b"], [61, 902, "b"]].forEach((each) => add(...each));
        arguments[0](samples.series("speed")[0][1]);
    """)
    assert runs == [[[1, 20], [3, 10]], [[5, 5]], [[8, 1]], [[61, 2]]]
    assert page.texts("#speed .axis span") == ["90 s ago", "45 s ago", "now"]


def test_the_chat_model_is_chosen_first_and_an_embedder_shows_its_own_plots_and_its_load(page, served):
    def is_busy():
        body = {"input": ["a cat"] * 3}
        httpx.post(f"{served.url}/v1/embeddings", json=body, headers={"x-api-key": "key"}).raise_for_status()
        ended, _, prompt, mean = (
            text.split()[-1] for text in page.texts("#requests output span, #speed output span, #batch output span")
        )
        return mean == "3" and not {"0", "unknown"} & {ended, prompt}

    assert page["#model"].get_property("value") == "<i>model</i>"
    assert page.plots() == ["requests", "speed", "batch", "cache", "queue"]
    page.choose(EMBEDDER)
    eventually(lambda: page.plots() == ["requests", "speed", "batch", "queue"])
    eventually(is_busy)
    eventually(lambda: int(page.texts("#models tr:first-child td")[-1]) > 0)
    page.choose("<i>model</i>")
    eventually(page["#chat"].is_displayed)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_a_contrast_of_four_and_a_half(page, scheme):
    for letter in "abc":
        page.ask_and_wait(letter * 30)
    page.ask_and_wait("d" * 99)
    page.browser.execute_cdp_cmd(
        "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
    )
    for prepare in ("", "document.querySelector('#panels').classList.add('stale');"):
        ratio, faintest = page.run(prepare + CONTRAST)
        assert ratio >= 4.5, faintest


def test_the_table_of_models_can_be_read_on_a_phone(page):
    size = {"width": 360, "height": 640, "deviceScaleFactor": 1, "mobile": True}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    try:
        boxes = page.run(
            "return [...document.querySelectorAll('#models td')].map((each) => each.getBoundingClientRect())"
        )
        assert max(box["right"] for box in boxes) <= 360 == page.run("return document.documentElement.scrollWidth")
        assert boxes[0]["width"] > 250
    finally:
        page.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def change(served, action, **fields):
    httpx.post(
        f"{served.url}/admin/{action}", json=fields, headers={"x-api-key": "admin"}, timeout=120
    ).raise_for_status()


def test_a_removed_models_conversation_goes_to_no_other_unasked(page, served):
    change(served, "add", model=str(served.folder), name="second")
    eventually(lambda: page.texts("#model option") == [EMBEDDER, "<i>model</i>", "second"])
    page.choose("second")
    page.ask_and_wait("private")
    change(served, "remove", name="second")
    eventually(lambda: "second is no longer served" in page["#remark"].text)
    page.ask("more")
    assert (page.history(), page.texts("#model option:checked")) == (["private"], ["second (removed)"])
    page.choose("<i>model</i>")
    eventually(lambda: page["#remark"].text == "From here on, <i>model</i> answers.")
    page.ask_and_wait()
    assert (page.run("return sent.at(-1).model"), page.history()[-1]) == ("<i>model</i>", "more")


def test_the_message_of_an_outage_goes_when_the_server_is_back(page):
    page.browser.execute_cdp_cmd("Network.setBlockedURLs", {"urls": ["*"]})
    try:
        page.ask_and_wait("anyone?")
        eventually(lambda: all("cannot be reached" in text for text in page.texts("#notice, #remark")))
        assert page.texts("#cache output") == ["held unknown"]
    finally:
        page.browser.execute_cdp_cmd("Network.setBlockedURLs", {"urls": []})
    eventually(lambda: page.texts("#notice, #remark") == ["", ""])


def test_a_frozen_server_is_told_from_one_that_has_gone(page, served):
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


def test_an_image_is_taken_from_a_file_and_from_a_paste_and_comes_back_if_it_is_refused(browser, tmp_path):
    vision.save("qwen3_vl", tmp_path)
    vision.picture(64, 64).save(tmp_path / "a.png")
    (tmp_path / "damaged.png").write_text("no image")
    pasted = vision.data_url(vision.picture(64, 64, seed=1))
    paste = """
    const bytes = Uint8Array.from(atob(arguments[0].split(",")[1]), (letter) => letter.charCodeAt(0));
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([bytes], "b.png", { type: "image/png" }));
    document.querySelector("#message").dispatchEvent(new ClipboardEvent("paste", { clipboardData, cancelable: true }));
    """
    with servers.bentoml(BENTOBELT_MODEL=tmp_path, BENTOBELT_MAX_CONTEXT=200) as server:
        page = Page(browser)
        browser.switch_to.new_window()
        browser.get(server.url)
        eventually(page["#chat"].is_displayed)
        page.run(TAP)
        page["#files"].send_keys(str(tmp_path / "damaged.png"))
        page.ask("what is this")
        eventually(lambda: "image 1: an upload is damaged" in page["#remark"].text and page.texts("#attached img"))
        page["#attached button"].click()
        page["#files"].send_keys(str(tmp_path / "a.png"))
        page.run(paste, pasted)
        page.ask()
        eventually(lambda: page.texts(".assistant .text") and page["#send"].is_enabled())
        ((first, second, text),) = page.history()
        assert first["image_url"]["url"] == vision.data_url(vision.picture(64, 64))
        assert (second["image_url"]["url"], text["text"]) == (pasted, "what is this")
        assert page.run("return [...document.querySelectorAll('.user img')].map((each) => each.naturalWidth)") == [
            64,
            64,
        ]
        assert not page["#attached"].is_displayed()
        browser.close()
        browser.switch_to.window(browser.window_handles[0])
