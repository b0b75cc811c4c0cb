import os
import shutil

import pytest
from selenium import webdriver

from benchmarks import servers
from tests import tiny as models
from tests.waiting import eventually

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=\"document.title='broken'\"><b>bold</b>"
QUIET = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync"""


@pytest.fixture
def browser(tmp_path):
    if not shutil.which("chromedriver") and not os.environ.get("CI"):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    for argument in [*QUIET.split(), f"--user-data-dir={tmp_path}/profile"]:
        options.add_argument(argument)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def test_the_page_asks_for_the_key_chats_plots_and_shows_html_as_text(browser, tmp_path):
    tokenizer = models.tokenizer()
    model = models.build("llama")
    tokenizer.add_tokens([MARKUP])
    for layer in model.model.layers:  # whatever it reads, this model says MARKUP
        layer.self_attn.o_proj.weight[:] = layer.mlp.down_proj.weight[:] = 0
    model.model.embed_tokens.weight[:] = 1
    model.lm_head.weight[:] = 0
    model.lm_head.weight[tokenizer.convert_tokens_to_ids(MARKUP)] = 1
    model.generation_config.max_new_tokens = 3
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")

    def find(selector):
        return browser.find_element("css selector", selector)

    with servers.bentoml(
        BENTOBELT_MODEL=tmp_path / "model", BENTOBELT_NAME="<i>model</i>", BENTOBELT_API_KEYS="key"
    ) as server:
        browser.get(f"{server.url}/live")
        eventually(lambda: "API key" in find("#notice").text)
        find("#key").send_keys("key")
        eventually(find("#chat").is_displayed)
        find("#message").send_keys("<u>hello</u>\n")
        eventually(lambda: find("#log").text == f"<u>hello</u>\n{MARKUP * 3}")
        eventually(lambda: browser.execute_script("return samples.some((each) => each.speed.output > 0)"))
    assert (browser.title, browser.find_elements("css selector", "img, b, u, i")) == ("bentobelt", [])
    assert [find(f"#{name} output").text.split()[0] for name in ("batch", "queue", "cache", "speed")] == [
        "batch",
        "none",
        "held",
        "output",
    ]
