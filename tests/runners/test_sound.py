"""Sound files as people have them. Each holds a tone, whose pitch and length tell what was read."""

import io
import random

import av
import numpy as np
import pytest

import bentobelt
from runners import sound

RATE = 16000
CODECS = {
    "wav": "pcm_s24le",
    "mp3": "mp3",
    "ipod": "aac",
    "adts": "aac",
    "ogg": "libopus",
    "webm": "libopus",
    "flac": "flac",
    "aiff": "pcm_s16be",
    "mpeg": "mp2",
}


def encoded(kind, rate=48000, gains=(1, 1), pitch=440, seconds=1.0, **tags):
    file = io.BytesIO()
    tone = 0.5 * np.sin(2 * np.pi * pitch * np.arange(int(rate * seconds)) / rate)
    layout = {1: "mono", 2: "stereo", 8: "7.1"}[len(gains)]
    samples = np.outer(tone, gains).astype(np.float32).reshape(1, -1)
    with av.open(file, "w", format=kind) as media:
        media.metadata.update(tags)
        stream = media.add_stream(CODECS[kind], rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples, "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        media.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(data, name="unnamed"):
        (tmp_path / name).write_bytes(data)
        return np.concatenate(list(sound.read_sound(tmp_path / name)))

    return read


def pitch(samples):
    return 2 * np.abs(np.fft.rfft(samples[2000:10000])).argmax()


@pytest.mark.parametrize("kind", CODECS)
def test_a_file_is_read_by_its_content_whatever_its_name_and_whatever_pads_it(read, kind):
    data = encoded(kind)
    for padding, name in ((b"", "a.MP3"), (b"\0", "a.webm"), (bytes(4096), "unnamed"), (b"TAG" + b" " * 125, "a.wav")):
        samples = read(data + padding, name)
        assert (len(samples), pitch(samples)) == (pytest.approx(RATE, rel=0.1), 440)


@pytest.mark.parametrize("kind", ["wav", "ipod", "flac"])
def test_a_title_that_is_not_utf8_does_no_harm(read, kind):
    before, after = encoded(kind, title="Resume").split(b"Resume")
    assert pitch(read(before + "Résumé".encode("latin-1") + after)) == 440


@pytest.mark.parametrize("kind", ["wav", "mp3", "ipod", "adts", "ogg", "webm", "flac"])
@pytest.mark.parametrize(("rate", "gains"), [(48000, (1, 1)), (24000, (1, 1)), (48000, (1,))])
def test_joined_files_are_read_to_the_end_though_their_rate_or_channels_change(read, kind, rate, gains):
    samples = read(encoded(kind) + encoded(kind, rate, gains, pitch=880, seconds=2))
    assert len(samples) == pytest.approx(3 * RATE, rel=0.1)
    assert (pitch(samples), pitch(samples[-RATE:])) == (440, 880)


@pytest.mark.parametrize("kind", ["mp3", "adts", "ogg", "flac"])
def test_a_bad_packet_is_skipped_and_a_file_that_is_cut_short_is_read_as_far_as_it_goes(read, kind):
    data = bytearray(encoded(kind, seconds=20))
    middle = len(data) // 2
    assert len(read(data[:middle])) == pytest.approx(10 * RATE, rel=0.15)
    data[middle : middle + 600] = random.Random(0).randbytes(600)
    assert len(read(data)) == pytest.approx(20 * RATE, rel=0.15)


@pytest.mark.parametrize(
    ("gains", "level"), [((1, 1), 1), ((1, -1), 1), ((0.5, -1), 0.75), ((0, 1), 0.5), ((1, -1) * 4, 1)]
)
def test_channels_in_opposite_phase_do_not_cancel(read, gains, level):
    mono = read(encoded("wav", gains=(1,), seconds=11))
    np.testing.assert_allclose(read(encoded("wav", gains=gains, seconds=11)), level * mono, atol=1e-4)


@pytest.mark.parametrize("kind", CODECS)
def test_any_damage_gives_sound_or_a_refusal(read, kind):
    chance = random.Random(kind)
    for _ in range(20):
        data = bytearray(encoded(kind, seconds=0.3))
        for _ in range(chance.choice([1, 4, 40])):
            data[chance.randrange(chance.choice([100, len(data)]))] = chance.randrange(256)
        try:
            samples = read(data)
        except bentobelt.InvalidRequest:
            continue
        assert samples.dtype == np.float32
        assert np.abs(samples).max() <= 1


def test_what_is_no_sound_or_too_long_is_refused(read, tmp_path, monkeypatch):
    (tmp_path / "b.wav").write_bytes(encoded("wav"))
    for data in (b"", b"words" * 999, f"ffconcat version 1.0\nfile {tmp_path}/b.wav\n".encode()):
        with pytest.raises(bentobelt.InvalidRequest, match="damaged, or holds no sound"):
            read(data)
    monkeypatch.setattr(sound, "MAX_SECONDS", 1.5)
    with pytest.raises(bentobelt.InvalidRequest, match=r"limit of 1\.5 s"):
        read(2 * encoded("wav"))
