"""The runners for images, labels and speech on one server, against transformers' pipelines. The models are tiny."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import httpx
import numpy as np
import openai
import PIL.Image
import pytest
import torch
import transformers

import bentobelt
from benchmarks import servers
from bentobelt.checkpoints.model import find
from runners import images, sound
from runners.speech import Transcription
from tests import names, tiny

pytestmark = pytest.mark.slow

TEXTS = ["the name", "of the user is", "and the assistant says: " * 3]
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def save_text_model(folder, head, labels):
    config = transformers.BertConfig(initializer_range=0.3, id2label=dict(enumerate(labels)), **tiny.SHAPE)
    config.label2id = {label: index for index, label in enumerate(labels)}
    tokenizer = tiny.tokenizer(None)
    tokenizer.pad_token = "<|end|>"
    tokenizer.model_max_length = 64
    tokenizer.save_pretrained(folder)
    head(config).save_pretrained(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("tasks")
    torch.manual_seed(0)
    save_text_model(root / "tags", transformers.BertForTokenClassification, ["O", "B-X", "I-X", "B-Y"])
    save_text_model(
        root / "nli", transformers.BertForSequenceClassification, ["contradiction", "neutral", "entailment"]
    )
    resnet = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=7)
    transformers.ResNetForImageClassification(resnet).save_pretrained(root / "labels")
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}).save_pretrained(root / "labels")
    yolos = transformers.YolosConfig(image_size=[64, 64], num_detection_tokens=4, initializer_range=0.3, **SMALL)
    transformers.YolosForObjectDetection(yolos).save_pretrained(root / "boxes")
    transformers.YolosImageProcessorPil(size={"shortest_edge": 32, "longest_edge": 64}).save_pretrained(root / "boxes")
    return root


@pytest.fixture(scope="module")
def tasks(folder):
    extra = [str(folder / name) for name in ("tags", "labels", "boxes")]
    extra.append({"model": str(folder / "nli"), "task": "zero-shot-classification"})
    variables = {"BENTOBELT_MODEL": names.WHISPER, "BENTOBELT_EXTRA_MODELS": json.dumps(extra)}
    with servers.bentoml(**variables) as server, httpx.Client(base_url=server.url, timeout=120) as session:
        yield session


@pytest.fixture(scope="module")
def transcriptions(tasks):
    return openai.OpenAI(base_url=f"{tasks.base_url}/v1", api_key="none", max_retries=0).audio.transcriptions


def at_once(function, inputs):
    with ThreadPoolExecutor(len(inputs)) as pool:
        return list(pool.map(function, inputs))


def png(size, seed=0):
    file = io.BytesIO()
    PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 255, (*size[::-1], 3), np.uint8)).save(file, "PNG")
    return file.getvalue()


def encoded(ending, codec, rate, seconds=1.0):
    """A tone of 440 Hz, in stereo."""
    file = io.BytesIO()
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate, dtype=np.float32)
    with av.open(file, "w", format={"m4a": "ipod"}.get(ending, ending)) as media:
        stream = media.add_stream(codec, rate=rate)
        frame = av.AudioFrame.from_ndarray(np.stack([tone, tone]), "fltp", "stereo")
        frame.sample_rate = rate
        media.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def test_entities_are_those_of_transformers_and_a_long_text_is_read_to_its_end(folder, tasks):
    reference = transformers.pipeline("ner", str(folder / "tags"), aggregation_strategy="simple", device="cpu")
    replies = at_once(lambda text: tasks.post("/tag", json={"texts": [text]}).json()[0], TEXTS)
    for ours, theirs in zip(replies, reference(TEXTS), strict=True):
        spans = [(each["entity_group"], each["start"], each["end"]) for each in theirs]
        assert [(each["label"], each["start"], each["end"]) for each in ours] == spans
        assert [each["score"] for each in ours] == pytest.approx([each["score"] for each in theirs], abs=5e-3)
    long = TEXTS[2] * 20
    empty, entities = tasks.post("/tag", json={"texts": ["", long]}).json()
    assert empty == []
    assert entities[-1]["end"] > len(long) - 30


def test_labels_that_the_caller_names_are_scored_as_by_transformers(folder, tasks):
    assert find(str(folder / "nli")).task == "classification"
    reference = transformers.pipeline("zero-shot-classification", str(folder / "nli"), device="cpu")
    labels = ["the tool", "user"]
    replies = at_once(lambda text: tasks.post("/choose", json={"texts": [text], "labels": labels}).json()[0], TEXTS)
    for ours, theirs in zip(replies, reference(TEXTS, labels), strict=True):
        assert ours["scores"] == pytest.approx(dict(zip(theirs["labels"], theirs["scores"], strict=True)), abs=5e-3)
    assert tasks.post("/choose", json={"texts": ["a"], "labels": labels, "template": "{:9}"}).status_code == 400


@pytest.mark.parametrize(
    ("route", "task", "name", "options"),
    [
        ("/label", "image-classification", "labels", {"top_k": 3}),
        ("/detect", "object-detection", "boxes", {"threshold": 0}),
    ],
)
def test_images_get_transformers_results(folder, tasks, route, task, name, options):
    files = [png(size, seed) for seed, size in enumerate([(40, 40), (40, 40), (64, 40), (33, 50)])]
    reference = transformers.pipeline(task, str(folder / name), device="cpu")
    replies = at_once(lambda file: tasks.post(route, files={"images": ("a.png", file)}, data=options).json()[0], files)
    for ours, file in zip(replies, files, strict=True):
        theirs = reference(PIL.Image.open(io.BytesIO(file)), **options)
        assert ours == [each | {"score": pytest.approx(each["score"], abs=1e-5)} for each in theirs] != []


def test_a_bad_image_gets_a_400_and_harms_no_other(tasks):
    uploads = [("a.png", png((40, 40))), ("a.jpg", png((40, 40))), ("a", b"words"), ("a.png", png((40, 40))[:200])]
    uploads.append(("a.png", png((1, 400))))
    replies = at_once(lambda upload: tasks.post("/label", files={"images": upload}), uploads)
    assert [reply.status_code for reply in replies] == [200, 400, 400, 400, 400]
    assert "JPEG" in replies[1].text
    named = tasks.post("/label", files={"images": (None, f"{tasks.base_url}/live")})
    assert (named.status_code, "must be uploaded" in named.text) == (400, True)


def test_pixels_and_seconds_have_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 99)
    monkeypatch.setattr(sound, "MAX_SECONDS", 0.5)
    (tmp_path / "a.png").write_bytes(png((10, 10)))
    (tmp_path / "a.wav").write_bytes(encoded("wav", "pcm_s16le", 8000))
    with pytest.raises(bentobelt.InvalidRequest, match="limit of 99 pixels"):
        images.read_image(tmp_path / "a.png")
    with pytest.raises(bentobelt.InvalidRequest, match=r"limit of 0\.5 s"):
        sound.read_sound(tmp_path / "a.wav", 16000)


@pytest.mark.parametrize(
    ("ending", "codec", "rate"),
    [("wav", "pcm_s24le", 8000), ("mp3", "mp3", 44100), ("m4a", "aac", 22050), ("ogg", "libopus", 48000)],
)
def test_sound_is_read_from_the_files_that_people_have(tmp_path, ending, codec, rate):
    for name in (f"a.{ending.upper()}", "unnamed"):
        (tmp_path / name).write_bytes(encoded(ending, codec, rate))
        samples = sound.read_sound(tmp_path / name, 16000)
        assert len(samples) == pytest.approx(16000, rel=0.1)
        assert np.abs(np.fft.rfft(samples[:8000])).argmax() == 220


def test_speech_is_transcribed_as_by_transformers(transcriptions):
    file = Path(__file__).with_name("spoken.ogg")  # by Piper's voice ljspeech, which is in the public domain
    reference = transformers.pipeline("automatic-speech-recognition", names.WHISPER, device="cpu")
    expected = reference(sound.read_sound(file, 16000), generate_kwargs={"language": "en", "task": "transcribe"})
    requests = [{"language": "en"}, {"response_format": "srt"}, {"response_format": "verbose_json"}]
    plain, subtitles, verbose = at_once(
        lambda each: transcriptions.create(model=names.WHISPER, file=file, **each), requests
    )
    assert plain.text == expected["text"].strip()
    assert "nice today" in plain.text
    assert subtitles.startswith("1\n00:00:00,000 --> 00:00:0")
    assert (verbose.language, verbose.segments[0].text) == ("english", verbose.text)


def test_a_bad_request_to_transcribe_names_its_cause(transcriptions, tmp_path):
    wav = encoded("wav", "pcm_s16le", 8000)
    (tmp_path / "b.wav").write_bytes(wav)
    playlist = f"ffconcat version 1.0\nfile {tmp_path}/b.wav\n".encode()
    for fields, cause in (
        ({"file": ("a.mp3", wav)}, "no mp3 sound"),
        ({"file": ("a.wav", b"")}, "damaged"),
        ({"file": ("a", playlist)}, "damaged"),
        ({"file": ("a.wav", wav), "language": "elvish"}, "language"),
        ({"file": ("a.wav", wav), "timestamp_granularities": ["word"]}, "timestamp_granularities"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            transcriptions.create(model=names.WHISPER, **fields)


def test_a_missing_decoder_is_named(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(bentobelt.StartupError, match=r"module av.*\[audio\]"):
        Transcription(bentobelt.Model("m", "nowhere", "transcription"))
