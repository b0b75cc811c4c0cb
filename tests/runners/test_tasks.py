"""The runners for images, labels and speech on one server, against transformers' pipelines. The models are tiny."""

import io
import json
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import httpx
import numpy as np
import openai
import PIL.Image
import PIL.ImageDraw
import pytest
import scipy.io.wavfile
import torch
import transformers

import bentobelt
from benchmarks import servers
from bentobelt.checkpoints.model import find
from bentobelt.generation.speech import reading
from bentobelt.generation.speech.prompter import SpeechPrompter
from bentobelt.image_files import read_image
from runners import images, sound
from runners.speech import Whisper, transcription_for
from tests import names, tiny

pytestmark = pytest.mark.slow

TEXTS = ["the name", "of the user is", "and the assistant says: " * 3]
SPOKEN = Path(__file__).with_name("spoken.ogg")  # by Piper's voice ljspeech, which is in the public domain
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


def spoken():
    return np.concatenate(list(sound.read_sound(SPOKEN)))


def wav_of(samples):
    file = io.BytesIO()
    scipy.io.wavfile.write(file, 16000, samples)
    return file.getvalue()


def test_a_long_text_is_tagged_to_its_end(tasks):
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
    long = {"texts": [TEXTS[2] * 9], "labels": labels, "multi_label": True}
    assert "limit is 64" in tasks.post("/choose", json=long).text
    theirs = reference(long["texts"][0], labels, multi_label=True)
    (ours,) = tasks.post("/choose", json=long | {"truncate": True}).json()
    assert ours["scores"] == pytest.approx(dict(zip(theirs["labels"], theirs["scores"], strict=True)), abs=5e-3)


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
        assert ours == [each | {"score": pytest.approx(each["score"], abs=1e-3)} for each in theirs] != []


def test_a_bad_image_gets_a_400_and_harms_no_other(tasks):
    uploads = [("a.png", png((40, 40))), ("a.jpg", png((40, 40))), ("a", b"words"), ("a.png", png((40, 40))[:200])]
    uploads.append(("a.png", png((1, 400))))
    replies = at_once(lambda upload: tasks.post("/label", files={"images": upload}), uploads)
    assert [reply.status_code for reply in replies] == [200, 200, 400, 400, 400]
    assert "images.0: an upload is damaged" in replies[2].text
    named = tasks.post("/label", files={"images": (None, f"{tasks.base_url}/live")})
    assert (named.status_code, "must be uploaded" in named.text) == (400, True)


def test_one_image_at_a_time_is_held_at_its_own_size(folder, tmp_path, monkeypatch):
    held = []

    def read(file):
        assert not any(each() for each in held)
        image = read_image(file)
        held.append(weakref.ref(image))
        return image

    monkeypatch.setattr(bentobelt, "read_image", read)
    (tmp_path / "a.png").write_bytes(png((90, 70)))
    for runnable, name, method in (
        (images.ImageClassification, "labels", "label"),
        (images.ObjectDetection, "boxes", "detect"),
    ):
        with bentobelt.Runner(runnable, init={"model": find(str(folder / name))}) as runner:
            assert len(getattr(runner, method).run([tmp_path / "a.png"] * 3)) == 3


def test_detr_loads_without_timm_and_finds_what_it_does_with_it(tmp_path):
    """The figures are those of transformers' pipeline with timm, for a disc on white."""
    image = PIL.Image.new("RGB", (200, 200), "white")
    PIL.ImageDraw.Draw(image).ellipse((40, 60, 140, 160), "orangered")
    image.save(tmp_path / "disc.png")
    with bentobelt.Runner(images.ObjectDetection, init={"model": find(names.DETECTOR)}) as runner:
        (found,) = runner.detect.run([tmp_path / "disc.png"], threshold=0.5)
    box = {"xmin": 39, "ymin": 58, "xmax": 141, "ymax": 162}
    assert found == [{"label": "frisbee", "score": pytest.approx(0.998596, abs=1e-5), "box": pytest.approx(box, abs=1)}]


def test_a_recording_may_be_larger_than_other_uploads(tasks):
    wav = encoded("wav", "pcm_s16le", 8000).ljust(33 * 2**20, b"\0")
    assert tasks.post("/v1/audio/transcriptions", files={"file": ("a.wav", wav)}).status_code == 200
    refusal = tasks.post("/label", files={"images": ("a.png", wav)})
    assert (refusal.status_code, "max_upload_bytes" in refusal.text) == (413, True)


def test_speech_is_transcribed_as_by_transformers(transcriptions):
    reference = transformers.pipeline("automatic-speech-recognition", names.WHISPER, device="cpu")
    expected = reference(spoken(), generate_kwargs={"language": "en", "num_beams": 1})
    requests = [{"language": "en"}, {"response_format": "srt"}, {"response_format": "verbose_json"}]
    plain, subtitles, verbose = at_once(
        lambda each: transcriptions.create(model=names.WHISPER, file=SPOKEN, **each), requests
    )
    assert plain.text == expected["text"].strip()
    assert "nice today" in plain.text
    assert subtitles.startswith("1\n00:00:00,")
    assert (verbose.language, verbose.segments[0].text) == ("english", verbose.text)


def test_each_part_of_a_long_recording_is_timed_and_streamed_and_the_same_under_load(transcriptions):
    pause = np.zeros(35 * 16000, np.float32)
    file = ("a.wav", wav_of(np.concatenate([pause, spoken(), pause, spoken() / 2])))
    starts = [35, 70 + len(spoken()) / 16000]

    def timed(_):
        fields = {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}
        return transcriptions.create(model=names.WHISPER, file=file, **fields)

    first, *others = at_once(timed, range(3))
    assert others == [first, first] == [timed(0)] * 2
    segments = [openai.types.audio.TranscriptionSegment.model_validate(each.model_dump()) for each in first.segments]
    assert [each.start for each in segments] == pytest.approx(starts, abs=0.3)
    assert all("nice today" in each.text and -1 < each.avg_logprob < 0 < each.no_speech_prob < 0.2 for each in segments)
    assert " ".join(each.word for each in first.words) == first.text
    times = [time for each in first.words for time in (each.start, each.end)]
    assert times == sorted(times)
    assert (times[0], times[-1]) == pytest.approx((35, segments[-1].end), abs=0.4)
    *deltas, done = transcriptions.create(model=names.WHISPER, file=file, stream=True)
    assert len(deltas) == 2
    assert "".join(each.delta for each in deltas) == done.text == first.text


def test_silence_has_no_words_and_english_is_its_own_translation(tasks):
    silent = tasks.post("/v1/audio/transcriptions", files={"file": wav_of(np.zeros(80_000, np.float32))})
    assert silent.json()["text"] == ""
    assert "nice today" in tasks.post("/v1/audio/translations", files={"file": SPOKEN.read_bytes()}).json()["text"]


def test_a_text_that_loops_is_decoded_again_at_a_higher_temperature(monkeypatch):
    monkeypatch.setattr(reading, "MAX_COMPRESSION", 0.1)
    monkeypatch.setattr(reading, "TEMPERATURES", (0.0, 0.2))
    temperatures = []
    transcript = SpeechPrompter.transcript
    monkeypatch.setattr(SpeechPrompter, "transcript", lambda *a: temperatures.append(a[3]) or transcript(*a))
    with bentobelt.Runner(Whisper, init={"model": find(names.WHISPER)}) as runner:
        assert "nice today" in runner.transcribe.run([SPOKEN])[0]["text"]
    assert temperatures == [0, 0.2]


def test_a_ctc_model_times_its_words_from_the_recordings_start(tmp_path):
    config = transformers.Wav2Vec2Config(vocab_size=5, conv_dim=[8] * 7, num_conv_pos_embedding_groups=2, **SMALL)
    torch.manual_seed(0)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(tmp_path)
    (tmp_path / "vocab.json").write_text(json.dumps({"<pad>": 0, "|": 1, "A": 2, "B": 3, "<unk>": 4}))
    transformers.Wav2Vec2CTCTokenizer(str(tmp_path / "vocab.json")).save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    (tmp_path / "a.wav").write_bytes(wav_of(np.concatenate([np.zeros(160_000, np.float32), spoken()])))
    model = find(str(tmp_path))
    with bentobelt.Runner(transcription_for(model), init={"model": model}) as runner:
        (found,) = runner.transcribe.run([tmp_path / "a.wav"], words=True)
    assert 9 < found["words"][0]["start"] < found["words"][-1]["end"] <= found["seconds"]
    assert " ".join(each["word"] for each in found["words"]) == found["text"]


def test_a_bad_request_to_transcribe_names_its_cause(transcriptions, tmp_path):
    wav = encoded("wav", "pcm_s16le", 8000)
    (tmp_path / "b.wav").write_bytes(wav)
    playlist = f"ffconcat version 1.0\nfile {tmp_path}/b.wav\n".encode()
    for fields, cause in (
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
        Whisper(bentobelt.Model("m", "nowhere", "transcription"))
