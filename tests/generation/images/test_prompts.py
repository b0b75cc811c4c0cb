"""From a request's images to a prompt: what is taken, what is refused, and what is done only once."""

import base64
import gc
import http.server
import io
import threading

import PIL.Image
import pytest
import safetensors.torch

import bentobelt
from bentobelt.api.messages.body import CountBody
from bentobelt.api.responses.body import ResponsesBody
from bentobelt.generation.chat_options import ChatOptions
from bentobelt.generation.images import preparing, sources
from bentobelt.generation.images.sources import ImageSources
from bentobelt.generation.validation import parse
from tests import tiny, vision
from tests.vision import asking, data_url, picture

SHORT = {"max_tokens": 2, "temperature": 0, "logprobs": True, "progress": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    saved = tmp_path_factory.mktemp("seer")
    vision.save("qwen3_vl", saved)
    return saved


@pytest.fixture(scope="module")
def seer(folder):
    with bentobelt.LLM(folder) as llm:
        yield llm


def request_for(llm, messages, key="", **options):
    parsed = parse(ChatOptions, {"messages": messages, **options})
    return llm._prompter.chat_requests(parsed.conversation(), parsed, key)[0]


def digests(request):
    return [each.crop.digest for each in request.images.placed]


def with_url(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


@pytest.mark.parametrize("settings", [{}, {"special_tokens_in_messages": True}])
def test_a_placeholder_that_a_user_types_stays_text(folder, settings):
    with bentobelt.LLM(folder, **settings) as llm:
        request = request_for(llm, asking("a <|image_pad|> b", picture(64, 64)))
        (placed,) = request.images.placed
        assert request.prompt.count(request.prompt[placed.positions[0]]) == len(placed.positions) == 64
        assert "a <|image_pad|> b<|vision_start|>" in llm._prompter.decode(request.prompt)


@pytest.mark.parametrize("kind", vision.KINDS)
def test_a_limit_on_tokens_and_low_detail_scale_an_image_down(kind, tmp_path):
    vision.save(kind, tmp_path)
    with bentobelt.LLM(tmp_path, max_image_tokens=80) as llm:
        for size in [(900, 700), (1500, 40), (1, 1), (40, 2000)]:
            usual, low = (request_for(llm, asking(picture(*size), detail=each)) for each in ("high", "low"))
            assert 0 < sum(len(each.positions) for each in usual.images.placed) <= 80
            assert len(low.prompt) <= len(usual.prompt)
            assert len(low.images.placed) == 1
        assert llm.chat(asking(picture(1, 1)), **SHORT)[0].error is None


def test_an_image_is_the_same_however_it_was_saved(seer):
    upright = picture(64, 40)
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    clear = upright.convert("RGBA")
    clear.paste((0, 0, 0, 0), (0, 0, 9, 9))
    upright.paste("white", (0, 0, 9, 9))
    data = data_url(upright).partition(",")[2]
    wrapped = "\r\n".join(data[start : start + 76] for start in range(0, len(data), 76)).rstrip("=")
    urls = [data_url(upright.transpose(PIL.Image.ROTATE_90), exif=exif), data_url(clear), data_url(upright, "BMP")]
    for url in [*urls, f"DATA:image/jpeg;charset=utf-8;base64,{wrapped}"]:
        assert digests(request_for(seer, with_url(url))) == digests(request_for(seer, asking(upright)))


def test_an_image_is_decoded_once_for_each_key_and_salt(seer, monkeypatch):
    decoded = []
    monkeypatch.setattr(preparing, "read_image", lambda data: decoded.append(1) or bentobelt.read_image(data))
    messages = asking(picture(50, 50, seed=7))
    for key, salt in [("a", ""), ("a", ""), ("b", ""), ("a", "salt"), ("b", "")]:
        request_for(seer, messages, key, cache_salt=salt)
    assert len(decoded) == 3


def test_all_three_dialects_take_images_in_messages_and_in_results_and_keep_their_order(seer):
    first, second, third = (data_url(picture(64, 64, seed)) for seed in range(3))
    ids = ["x", "y"]

    def block(url):
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}}

    calls = [{"id": each, "function": {"name": "f"}} for each in ids]
    results = [("y", third), ("x", second)]  # which come back in another order than that of their calls
    chat = [*with_url(first), {"role": "assistant", "tool_calls": calls}]
    chat += [with_url(url)[0] | {"role": "tool", "tool_call_id": each} for each, url in results]
    items = [{"role": "user", "content": [{"type": "input_image", "image_url": first, "detail": "auto"}]}]
    items += [{"type": "function_call", "call_id": each, "name": "f"} for each in ids]
    items += [
        {"type": "function_call_output", "call_id": each, "output": [{"type": "input_image", "image_url": url}]}
        for each, url in results
    ]
    turns = [
        {"role": "user", "content": [block(first)]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": each, "name": "f", "input": {}} for each in ids]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": i, "content": [block(u)]} for i, u in results],
        },
    ]
    expected = request_for(seer, chat)
    assert digests(expected) == [digests(request_for(seer, with_url(url)))[0] for url in (first, second, third)]
    for body in (parse(ResponsesBody, {"input": items}), parse(CountBody, {"messages": turns})):
        (found,) = seer._prompter.chat_requests(body.conversation(), parse(ChatOptions, {"messages": chat}))
        assert (found.prompt, digests(found)) == (expected.prompt, digests(expected))


def test_a_template_for_text_alone_gets_the_placeholder_as_text(folder, seer):
    messages = asking("the", picture(40, 40), "name")
    with bentobelt.LLM(folder, chat_template=tiny.CHATML) as llm:
        assert request_for(llm, messages).prompt == request_for(seer, messages).prompt


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (with_url("https://example.com/a.png"), "image 1: it is a URL whose host is not in the setting image_hosts"),
        (with_url("file:///etc/passwd"), "never read"),
        (with_url("/etc/passwd"), "never read"),
        (with_url("data:image/png;base64,a$b"), "not valid base64"),
        (with_url("data:image/svg+xml,<svg/>"), "must be in base64"),
        (with_url("data:image/png;base64,AAAA"), "is damaged, or is no"),
        (asking(picture(600, 9)), "more than 50 times"),
        (asking(*[picture(2, 2)] * 129), "over the limit of 128"),
        (asking(*[picture(128, 128)] * 9), "the first 9 images have 2304 tokens"),
        ([asking(picture(9, 9))[0] | {"role": "system"}], "not the system's"),
        ([{"role": "user", "content": [{"type": "video_url", "video_url": {"url": ""}}]}], "'video_url' is not"),
        ([{"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}], "'input_audio' is not"),
    ],
)
def test_a_refusal_names_its_cause(seer, messages, cause):
    with pytest.raises(bentobelt.InvalidRequest, match=cause):
        request_for(seer, messages)


def test_a_model_whose_tower_is_not_used_reads_text_and_says_why(folder, seer, tmp_path):
    vision.save("qwen3_vl", tmp_path)
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    text_only = {name: weight.clone() for name, weight in weights.items() if "visual" not in name}
    (tmp_path / "model.safetensors").unlink()
    safetensors.torch.save_file(text_only, tmp_path / "model.safetensors")
    for location, settings, why in [(folder, {"images": "off"}, "images is off"), (tmp_path, {}, "lack the weight")]:
        with bentobelt.LLM(location, **settings) as llm:
            assert (
                llm.chat(asking("the name"), **SHORT)[0].logprobs == seer.chat(asking("the name"), **SHORT)[0].logprobs
            )
            with pytest.raises(bentobelt.InvalidRequest, match=why):
                llm.chat(asking(picture(9, 9)), **SHORT)


def test_pixels_are_bounded_and_a_long_list_of_conversations_takes_turns(folder, monkeypatch):
    monkeypatch.setattr(preparing, "MAX_HELD_BYTES", 4 * 3 * 64 * 64)
    conversations = [asking(picture(64, 64, seed)) for seed in range(11)]
    gc.disable()  # so that the pixels are seen to go at once
    try:
        with bentobelt.LLM(folder) as llm:
            held = [request_for(llm, each) for each in conversations[:4]]
            with pytest.raises(bentobelt.Overloaded):
                request_for(llm, conversations[4])
            held.clear()
            assert len({result.logprobs[0].logprob for result in llm.chat(conversations, **SHORT)}) == 11
    finally:
        gc.enable()


@pytest.fixture
def host():
    picture(9, 9).save(file := io.BytesIO(), "PNG")
    finished = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            if self.path == "/hangs":
                finished.wait()
                return
            redirects = {"/near": "/image", "/far": f"http://localhost:{port}/image", "/loops": "/loops"}
            redirects["/file"] = "file:///etc/passwd"
            self.send_response(302 if self.path in redirects else 404 if self.path == "/gone" else 200)
            self.send_header("Location", redirects.get(self.path, ""))
            self.end_headers()
            self.wfile.write(bytes(9999) if self.path == "/large" else server.image)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        port = server.server_port
        server.name, server.image, server.asked = f"127.0.0.1:{port}", file.getvalue(), []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        finished.set()
        server.shutdown()


def test_a_listed_host_is_fetched_from(folder, host):
    with bentobelt.LLM(folder, image_hosts=host.name) as llm:
        as_data = request_for(llm, with_url(f"data:;base64,{base64.b64encode(host.image).decode()}"))
        assert digests(request_for(llm, with_url(f"http://{host.name}/near"))) == digests(as_data)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/far", "redirects to a URL whose host is not in"),
        ("/file", "never read"),
        ("/loops", "redirects more than 3"),
        ("/large", "over the limit"),
        ("/gone", "status 404"),
        ("/hangs", "not fetched within"),
    ],
)
def test_a_fetch_keeps_to_its_limits(host, monkeypatch, path, cause):
    monkeypatch.setattr(sources, "MAX_FETCHED_BYTES", 999)
    monkeypatch.setattr(sources, "FETCH_SECONDS", 0.2 if path == "/hangs" else 60)
    with pytest.raises(bentobelt.InvalidRequest, match=cause):
        ImageSources([host.name]).read(f"http://{host.name}{path}", sources.time.monotonic())
    assert set(host.asked) <= {path}


def test_a_host_is_listed_only_for_its_own_port_and_its_whole_name(host):
    port = host.server_port
    for listed, url in [
        ("127.0.0.1", host.name),
        (host.name, f"{host.name}@localhost:{port}"),
        ("host", f"localhost:{port}"),
    ]:
        with pytest.raises(bentobelt.InvalidRequest, match="image_hosts"):
            ImageSources([listed]).read(f"http://{url}/image", 0)
    assert host.asked == []
