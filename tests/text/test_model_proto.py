import io
import sys

import pytest
import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from xlm.text.model_proto import parse_model


def trained(pairs, **settings):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(german for _, german in pairs),
        model_writer=model,
        vocab_size=330,
        hard_vocab_limit=False,
        minloglevel=2,
        **settings,
    )
    return model.getvalue()


def assert_same_fields(ours, theirs):
    for name in ours.DESCRIPTOR.fields_by_name:
        assert getattr(ours, name) == getattr(theirs, name), name


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "unigram", "user_defined_symbols": ["<x>"], "byte_fallback": True},
        {"model_type": "bpe", "add_dummy_prefix": False, "remove_extra_whitespaces": False},
        {"model_type": "char", "treat_whitespace_as_suffix": True, "self_test_sample_size": 2},
    ],
)
def test_a_model_reads_as_by_sentencepieces_own_code_and_loses_no_field(pairs, settings):
    model = trained(pairs, **settings)
    ours = parse_model(model)
    theirs = sentencepiece_model_pb2.ModelProto.FromString(model)
    assert_same_fields(ours.trainer_spec, theirs.trainer_spec)
    assert_same_fields(ours.normalizer_spec, theirs.normalizer_spec)
    for our_piece, their_piece in zip(ours.pieces, theirs.pieces, strict=True):
        assert_same_fields(our_piece, their_piece)
    assert sentencepiece_model_pb2.ModelProto.FromString(ours.SerializeToString()) == theirs


def test_sentencepieces_generated_code_is_not_needed(tokenizer, monkeypatch):
    """It refuses to load under an older protobuf, such as Colab's."""
    monkeypatch.delattr(sentencepiece, "sentencepiece_model_pb2")
    monkeypatch.setitem(sys.modules, "sentencepiece.sentencepiece_model_pb2", None)
    pieces = tokenizer.splitter.description().pieces
    assert [entry.piece for entry in pieces] == list(tokenizer.splitter.tokens)
