import json
import pickle
import subprocess
import sys
from pathlib import Path

import dill
import pytest
from torchtext.data import Field

import xlm
from tests.support import Trap, write
from xlm.loading import load_vocabulary

SCRIPT = """
import json, sys
sys.modules["xlm"] = None  # importing it now fails
import dill, torchtext
reports = []
for path in sys.argv[2:]:
    field = dill.load(open(path, "rb"))
    assert type(field) is torchtext.data.Field
    ids = field.process([field.preprocess(sys.argv[1])])[0].tolist()
    reports.append([ids, field.vocab.itos, field.vocab.stoi["<mask>"], field.vocab.freqs["<eos>"]])
print(json.dumps(reports))
"""
KINDS = ["bpe", "unigram", "word", "char"]


def test_a_script_without_xlm_gets_the_models_ids(train):
    text = "The Zebra sieht die schöne Tür, né?"
    models = [train(task="translation", tokenizer=k, savedir=k, max_update=1) for k in KINDS]
    command = [sys.executable, "-c", SCRIPT, text, *(f"{kind}/text.field" for kind in KINDS)]
    reports = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    for kind, model, (ids, itos, mask, sentences) in zip(KINDS, models, reports, strict=True):
        assert ids == model.tokenizer.encode(text)
        assert itos == model.tokenizer.tokens
        assert itos == Path(kind, "vocab.txt").read_text("utf-8").splitlines()
        assert (mask, sentences) == (5, 2 * 196)
        again, counts = load_vocabulary(f"{kind}/text.field")
        assert again.to_state() == model.tokenizer.to_state()
        assert counts[again.eos_id] == sentences


def test_vocab_txt_has_one_line_a_token_even_for_line_breaks(train):
    text = write("play.txt", "A:\nto be\u2028or not\x0c\n\n" * 30)
    model = train(train=[text], tokenizer="char", lines="document")
    lines = Path("checkpoints/vocab.txt").read_text("utf-8").splitlines()
    assert len(lines) == len(model.tokenizer)
    assert "\\n" in lines


@pytest.mark.parametrize("tokenize", [None, str.split])
def test_a_field_made_with_torchtext_keeps_its_ids(tokenize):
    field = Field(eos_token="<eos>", tokenize=tokenize)
    field.build_vocab([["Big", "dogs", "dogs"]])
    tokenizer, _ = load_vocabulary(write("text.field", dill.dumps(field)))
    assert tokenizer.encode("Big dogs big") == [field.vocab.stoi[w] for w in ("Big", "dogs", "big")]


def test_reading_a_field_runs_nothing():
    field = Field(tokenize=lambda text: text.split("-"))
    field.build_vocab([["a"]])
    field.extra = Trap()
    with pytest.raises(xlm.CheckpointError, match="code of its own"):
        load_vocabulary(write("text.field", dill.dumps(field)))
    with pytest.raises(xlm.CheckpointError, match="not a torchtext Field"):
        load_vocabulary(write("text.field", pickle.dumps(Trap())))
    assert not Path("sprung").exists()
