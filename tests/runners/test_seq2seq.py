"""Text-to-text models through their runners. They are tiny and random."""

import io
import json

import pytest
import sentencepiece
import torch
import transformers

import bentobelt
from bentobelt.checkpoints.model import find
from runners.seq2seq import Seq2Seq, TextToText, seq2seq_for
from tests import encoder_decoders, tiny

pytestmark = pytest.mark.slow


def save_marians_tokenizer(folder):
    """As published: a SentencePiece model for each language, whose pieces have other numbers in vocab.json."""
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([tiny.TEXT]), model_writer=file, vocab_size=36, minloglevel=2
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue()).id_to_piece(list(range(3, 36)))
    names = ["</s>", "<pad>", "<unk>", *sorted(pieces)]
    names += [f"▁w{number}" if number % 2 else f"s{number}" for number in range(tiny.VOCABULARY - len(names))]
    (folder / "vocab.json").write_text(json.dumps({name: number for number, name in enumerate(names)}))
    for name in ("source.spm", "target.spm"):
        (folder / name).write_bytes(file.getvalue())
    tokenizer = transformers.MarianTokenizer(
        *(str(folder / name) for name in ("source.spm", "target.spm", "vocab.json"))
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def test_marian_is_served_with_its_own_tokenizer_and_beams_from_a_bin_file(tmp_path):
    model = encoder_decoders.build("marian")
    model.generation_config.update(num_beams=4, bad_words_ids=[[1]], max_length=20, renormalize_logits=True)
    model.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    tokenizer = save_marians_tokenizer(tmp_path)
    prompt = "the user says there"
    expected = tokenizer.decode(model.generate(**tokenizer(prompt, return_tensors="pt"))[0], skip_special_tokens=True)
    found = find(str(tmp_path))
    assert seq2seq_for(found) is TextToText
    with bentobelt.Runner(TextToText, init={"model": found}, settings=bentobelt.Settings(dtype="float32")) as runner:
        assert "".join(runner.stream.stream(prompt, 19)) == expected != ""


def test_a_model_with_no_family_still_runs_through_transformers(tmp_path):
    config = transformers.PegasusConfig(**encoder_decoders.TOKENS | encoder_decoders.BART)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    tiny.save(model, tmp_path, template=None)
    tokenizer = tiny.tokenizer(None)
    tokens = model.generate(**tokenizer("the user", return_tensors="pt"), max_new_tokens=9)[0]
    found = find(str(tmp_path))
    assert seq2seq_for(found) is Seq2Seq
    with bentobelt.Runner(Seq2Seq, init={"model": found}) as runner:
        assert "".join(runner.stream.stream("the user", 9)) == tokenizer.decode(tokens, skip_special_tokens=True)
