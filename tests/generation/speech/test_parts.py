"""The parts of transcription that need no model, against transformers' own where it has them."""

import itertools
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from transformers.models.whisper.generation_whisper import _dynamic_time_warping

from bentobelt.generation.speech import alignment
from bentobelt.generation.speech.rules import TranscriptRules
from bentobelt.generation.speech.spectrogram import spectrogram
from bentobelt.generation.speech.windows import RATE, SpeechWindows
from runners.sound import read_sound

SPOKEN = Path(__file__).parents[2] / "runners/spoken.ogg"


def hiss(seconds):
    return np.random.default_rng(0).normal(0, 0.01, int(seconds * RATE)).astype(np.float32)


@pytest.fixture(scope="module")
def speech():
    return np.concatenate(list(read_sound(SPOKEN)))


@pytest.mark.parametrize(("seconds", "bins"), [(0.1, 80), (7.013, 128), (29.99, 80), (30, 80)])
def test_the_spectrogram_is_transformers(seconds, bins):
    expected = transformers.WhisperFeatureExtractor(bins)(hiss(seconds), sampling_rate=RATE).input_features[0]
    np.testing.assert_allclose(spectrogram(hiss(seconds), 3000, bins).T, expected, atol=1e-4)


def test_silence_and_hiss_have_no_windows():
    windows = SpeechWindows([np.zeros(40 * RATE, np.float32), hiss(40)])
    assert list(windows) == []
    assert windows.seconds == 80


def test_a_long_pause_is_left_out_and_a_cue_starts_with_its_speech(speech):
    first, second = SpeechWindows([hiss(33), speech, hiss(10), speech, hiss(1)])
    later = 43 + len(speech) / RATE
    assert (first.start, second.start) == (pytest.approx(32.3, abs=0.4), pytest.approx(later - 0.7, abs=0.4))
    assert first.end < later - 8
    assert second.within_speech(second.start, second.end)[0] == pytest.approx(later, abs=0.3)


@pytest.mark.parametrize("seed", range(3))
def test_a_long_talk_is_cut_at_its_pauses_and_loses_nothing_however_its_blocks_come(speech, seed):
    chance = random.Random(seed)
    pieces = [each for _ in range(30) for each in (speech, np.zeros(chance.randint(RATE // 2, RATE), np.float32))]
    talk = np.concatenate(pieces)
    windows = list(SpeechWindows(np.split(talk, sorted(chance.sample(range(len(talk)), 9)))))
    assert np.array_equal(np.concatenate([each.samples for each in windows]), talk)
    assert [each.start for each in windows] == [each.start for each in SpeechWindows([talk])]
    assert all(20 <= len(each.samples) / RATE <= 30 for each in windows[:-1])
    assert all(np.abs(each.samples[:800]).max() < 0.01 for each in windows[1:])


@pytest.mark.parametrize("seed", range(20))
def test_timestamps_follow_transformers_rules(seed):
    torch.manual_seed(seed)
    none = np.zeros(0, np.int64)
    ours = TranscriptRules(none, none, end_token=20, first_timestamp=22, latest_start=3)
    config = SimpleNamespace(no_timestamps_token_id=21, eos_token_id=20, max_initial_timestamp_index=3)
    theirs = transformers.WhisperTimeStampLogitsProcessor(config, begin_index=1)
    output = []
    while len(output) < 14 and 20 not in output:
        scores = torch.randn(60) * 3
        expected = theirs(torch.tensor([[21, *output]]), scores[None].clone())[0]
        ours.apply(scores, [21], output)
        assert scores.equal(expected)
        output.append(int(scores.argmax()))


@pytest.mark.parametrize("seed", range(5))
def test_time_warping_finds_transformers_path(seed):
    costs = np.random.default_rng(seed).normal(size=(9, 40))
    rows, columns = _dynamic_time_warping(costs)
    expected = [next(path)[1] for _, path in itertools.groupby(zip(rows, columns, strict=True), lambda at: at[0])]
    assert alignment._warp(costs).tolist() == expected


@pytest.mark.parametrize(
    ("pieces", "language", "words"),
    [
        ([b" It", b"'s", b" ni", b"ce", b"."], "en", [("It's", 0, 2), ("nice.", 2, 4)]),
        ([b"\xe9\x9b", b"\xa8", "です".encode(), "。".encode()], "ja", [("雨", 0, 2), ("です。", 2, 3)]),
    ],
)
def test_words_are_whole_and_take_their_punctuation_but_not_its_time(pieces, language, words):
    def decode(tokens):
        return b"".join(pieces[token] for token in tokens).decode(errors="replace")

    assert alignment.split_words(range(len(pieces)), decode, language) == words
