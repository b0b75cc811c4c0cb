"""Whisper and flan-t5 over HTTP, beside CTranslate2's int8 in this process. It needs faster-whisper and espeak-ng.

No input is sent twice, so the prefix cache helps nobody.
"""

import argparse
import itertools
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import transformers

from benchmarks import ceiling, servers
from bentobelt.machine import cores

WHISPER = "openai/whisper-base"
T5 = "google/flan-t5-base"
ROUNDS = 3
WHO = ("My neighbour", "The old teacher", "A young doctor", "Our driver", "The baker's son", "Her best friend")
WHAT = (
    "found a small key",
    "sold the blue boat",
    "painted the garden wall",
    "lost a heavy coat",
    "wrote a long letter",
)
WHEN = ("before the storm", "on Monday morning", "after the market closed", "during the winter", "late at night")
THEN = ("and nobody asked why", "but it was too late", "so we all went home", "and the whole town talked about it")

Run = Callable[[list[str]], list[str]]


def sentences() -> Iterator[str]:
    every = list(itertools.product(WHO, WHAT, WHEN, THEN))
    return ("{} {} {}, {}.".format(*every[index * 181 % len(every)]) for index in range(len(every)))


def in_turn(call: Callable[[str], str]) -> Run:
    return lambda inputs: [call(each) for each in inputs]


def together(call: Callable[[str], str]) -> Run:
    def run(inputs: list[str]) -> list[str]:
        with ThreadPoolExecutor(len(inputs)) as pool:
            return list(pool.map(call, inputs))

    return run


def race(name: str, make_inputs: Callable[[], list[str]], ours: Run, peer: Run) -> None:
    leads = []
    words = [0, 0]
    for _ in range(ROUNDS):
        inputs = make_inputs()
        seconds = []
        for side, run in enumerate((ours, peer)):
            started = time.perf_counter()
            words[side] += len(re.findall(r"\w+", " ".join(run(inputs))))
            seconds.append(time.perf_counter() - started)
        leads.append(seconds[1] / seconds[0])
    print(f"{name}: lead {statistics.median(leads):.2f}, with {words[0]} words to the peer's {words[1]}", flush=True)


def converted(model: str, folder: Path) -> Any:
    from ctranslate2.converters import TransformersConverter

    return TransformersConverter(model, copy_files=["tokenizer.json"]).convert(
        str(folder / "peer"), quantization="int8"
    )


def speech(client: httpx.Client, folder: Path) -> None:
    from faster_whisper import WhisperModel

    unsaid = sentences()
    numbers = itertools.count()

    def recording(length: int) -> str:
        file = str(folder / f"{next(numbers)}.wav")
        subprocess.run(["espeak-ng", "-s", "145", "-w", file, " ".join(itertools.islice(unsaid, length))], check=True)
        return file

    def ours(file: str) -> str:
        upload = {"file": Path(file).read_bytes()}
        reply = client.post("/v1/audio/transcriptions", files=upload, data={"language": "en"})
        return str(reply.raise_for_status().json()["text"])

    def peer(threads: int) -> Callable[[str], str]:
        model = WhisperModel(files, compute_type="int8", cpu_threads=threads, num_workers=cores() // threads)
        options = {"language": "en", "beam_size": 1, "temperature": 0, "condition_on_previous_text": False}
        return lambda file: " ".join(segment.text for segment in model.transcribe(file, **options)[0])

    files = converted(WHISPER, folder)
    wide, narrow = peer(cores()), peer(1)
    for call in (ours, wide, narrow):
        call(recording(1))
    race("Whisper, one user", lambda: [recording(1) for _ in range(4)], in_turn(ours), in_turn(wide))
    race("Whisper, eight users", lambda: [recording(1) for _ in range(8)], together(ours), together(narrow))
    race("Whisper, one long file", lambda: [recording(30)], in_turn(ours), in_turn(wide))


def text_to_text(client: httpx.Client, folder: Path) -> None:
    from ctranslate2 import Translator

    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    translator = Translator(converted(T5, folder), compute_type="int8", intra_threads=cores())
    prompts = (f"Translate to German: {sentence}" for sentence in sentences())

    def ours(prompt: str) -> str:
        return client.post("/stream", json={"prompt": prompt, "max_tokens": 48}).raise_for_status().text

    def peer(inputs: list[str]) -> list[str]:
        sources = [tokenizer.convert_ids_to_tokens(tokenizer.encode(each)) for each in inputs]
        results = translator.translate_batch(sources, beam_size=1, max_decoding_length=48)
        return [tokenizer.convert_tokens_to_string(each.hypotheses[0]) for each in results]

    peer([ours(next(prompts))])
    race("T5, one user", lambda: [*itertools.islice(prompts, 4)], in_turn(ours), in_turn(lambda each: peer([each])[0]))
    race("T5, sixteen users", lambda: [*itertools.islice(prompts, 16)], together(ours), peer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="int8")
    dtype = parser.parse_args().dtype
    print(ceiling.cpu())
    for model, measure in ((WHISPER, speech), (T5, text_to_text)):
        with (
            servers.bentoml(BENTOBELT_MODEL=model, BENTOBELT_DTYPE=dtype) as server,
            httpx.Client(base_url=server.url, timeout=600, trust_env=False) as client,
            tempfile.TemporaryDirectory() as folder,
        ):
            measure(client, Path(folder))


if __name__ == "__main__":
    main()
