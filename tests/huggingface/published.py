"""Tiny random models of each family, saved by transformers as a published one would be."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from tests.support import randomised, write
from xlm.decoding.filling import encode_masked
from xlm.sample import sample_pairs
from xlm.text.imported import BYTE_TOKENS

# English and German sentences in turn, so that TEXT[:2] is a pair of translations.
TEXT = [text for pair in sample_pairs(("en", "de"), 200, seed=7) for text in pair]

_ROBERTA_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


# Each family's tokenizer comes with the special tokens that its tokenizer_config.json declares.


def _byte_level_bpe(specials):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=specials,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    tokenizer.train_from_iterator(TEXT, trainer)
    return tokenizer


def _gpt2_tokenizer():
    roles = ("bos_token", "eos_token", "unk_token", "pad_token")
    return _byte_level_bpe(["<|endoftext|>"]), dict.fromkeys(roles, "<|endoftext|>")


def _roberta_tokenizer():
    tokenizer = _byte_level_bpe(_ROBERTA_SPECIALS)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return tokenizer, {}


def _unigram_tokenizer():
    tokenizer = Tokenizer(models.Unigram())
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.Metaspace()
    trainer = trainers.UnigramTrainer(
        vocab_size=300,
        special_tokens=_ROBERTA_SPECIALS,
        unk_token="<unk>",
        initial_alphabet=list("<>/жя"),
    )
    tokenizer.train_from_iterator(TEXT, trainer)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return tokenizer, {}


def _word_piece_tokenizer():
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    specials = ["[PAD]", "[unused1]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    trainer = trainers.WordPieceTrainer(vocab_size=300, special_tokens=specials)
    tokenizer.train_from_iterator(TEXT, trainer)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 4), ("[CLS]", 3))
    return tokenizer, {}


def _llama_tokenizer():
    """As Llama 2's: spaces are marks, one is put before the text, and bytes spell the rest."""
    specials = ["<unk>", "<s>", "</s>"]
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=450, special_tokens=[*specials, *BYTE_TOKENS])
    learner.train_from_iterator(TEXT, trainer)

    tokenizer = Tokenizer(learner.model)
    tokenizer.model.byte_fallback = True
    tokenizer.add_special_tokens(specials)
    marking = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(marking)
    unmarking = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    ]
    tokenizer.decoder = decoders.Sequence(unmarking)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A <s> $B", special_tokens=[("<s>", 1)]
    )
    return tokenizer, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


class Recipe(NamedTuple):
    class_name: str
    settings: dict
    make_tokenizer: Callable


_SIZE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
_SMALL = _SIZE | {"intermediate_size": 24, "max_position_embeddings": 300}
_GROUPED_QUERIES = _SMALL | {"num_key_value_heads": 2}
_ROBERTA = _SMALL | {"type_vocab_size": 1}
_DISTILBERT = {"dim": 16, "n_layers": 2, "n_heads": 4, "hidden_dim": 24}
_MODERNBERT = _SMALL | {
    "num_hidden_layers": 4,
    "local_attention": 6,  # far shorter than a sentence
    "pad_token_id": 1,
    "bos_token_id": 0,
    "cls_token_id": 0,
    "eos_token_id": 2,
    "sep_token_id": 2,
}
_LLAMA3 = _GROUPED_QUERIES | {
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 16,
    }
}
_MISTRAL = _GROUPED_QUERIES | {"sliding_window": 200}
_QWEN2 = _GROUPED_QUERIES | {"tie_word_embeddings": True}
_QWEN3 = _GROUPED_QUERIES | {"head_dim": 6}
_UNTIED = _SMALL | {"tie_word_embeddings": False}

MODELS = {
    "gpt2": Recipe("GPT2LMHeadModel", _SIZE | {"n_positions": 300}, _gpt2_tokenizer),
    "llama": Recipe("LlamaForCausalLM", _SMALL, _llama_tokenizer),
    "llama3": Recipe("LlamaForCausalLM", _LLAMA3, _gpt2_tokenizer),
    "mistral": Recipe("MistralForCausalLM", _MISTRAL, _llama_tokenizer),
    "qwen2": Recipe("Qwen2ForCausalLM", _QWEN2, _gpt2_tokenizer),
    "qwen3": Recipe("Qwen3ForCausalLM", _QWEN3, _gpt2_tokenizer),
    "distilbert": Recipe("DistilBertForMaskedLM", _DISTILBERT, _word_piece_tokenizer),
    "modernbert": Recipe("ModernBertForMaskedLM", _MODERNBERT, _roberta_tokenizer),
    "bert": Recipe("BertForMaskedLM", _SMALL, _word_piece_tokenizer),
    "untied-bert": Recipe("BertForMaskedLM", _UNTIED, _word_piece_tokenizer),
    "roberta": Recipe("RobertaForMaskedLM", _ROBERTA, _roberta_tokenizer),
    "xlm-roberta": Recipe("XLMRobertaForMaskedLM", _ROBERTA, _unigram_tokenizer),
    "camembert": Recipe("CamembertForMaskedLM", _ROBERTA, _unigram_tokenizer),
}
CAUSAL = [name for name, recipe in MODELS.items() if "Masked" not in recipe.class_name]


def save(name, folder, head="ForMaskedLM", **settings):
    """Save one of MODELS. An encoder may get another `head`, such as ForTokenClassification."""
    recipe = MODELS[name]
    backend, specials = recipe.make_tokenizer()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **specials)
    tokenizer.save_pretrained(folder)

    special_ids = {f"{role}_id": backend.token_to_id(token) for role, token in specials.items()}
    special_ids.pop("pad_token_id", None)  # GPT-2's config.json has none.
    model_class = getattr(transformers, recipe.class_name.replace("ForMaskedLM", head))
    config = model_class.config_class(
        vocab_size=backend.get_vocab_size(), **(recipe.settings | settings), **special_ids
    )
    randomised(model_class(config)).save_pretrained(folder)
    return str(folder)


def edit_json(path, **changes):
    content = json.loads(Path(path).read_bytes())
    write(path, json.dumps(content | changes))


def open_folder(folder):
    """The model and the tokenizer, as transformers opens them. No weight may be missing."""
    (class_name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model, report = getattr(transformers, class_name).from_pretrained(
        folder, output_loading_info=True, dtype=torch.float32
    )
    assert not report["missing_keys"]
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def only_task(model):
    (task,) = model.tasks.values()
    return task


def framed_ids(model, text):
    """The ids of a text, between the special tokens that an imported model expects."""
    frame = only_task(model).layout.frame
    return [*frame.opening, *model.tokenizer.encode(text), *frame.closing]


def tlm_ids(model, english, german):
    """The ids of a pair, which may hold masks, as a translation model reads it to fill them."""
    first = torch.tensor([encode_masked(model.tokenizer, english)])
    second = torch.tensor([encode_masked(model.tokenizer, german)])
    rows = model.tasks["translation"].layout.tlm_rows(first, second, ("en", "de"))
    return rows.tokens[0].tolist()


@torch.no_grad()
def assert_same_logits(task, hf_model, rows, tolerance=1e-4):
    """Compare on a padded batch. xlm's vocabulary may end in special tokens that the other lacks.

    float32 keeps about 7 digits, so the tolerance leaves room for a hundred roundings of a logit
    of 10.
    """
    pad_id = task.tokenizer.pad_id
    tokens = torch.nn.utils.rnn.pad_sequence(
        [torch.tensor(row) for row in rows], batch_first=True, padding_value=pad_id
    )
    is_real = tokens != pad_id
    hf_tokens = tokens.masked_fill(~is_real, hf_model.config.pad_token_id or 0)
    expected = hf_model(hf_tokens, attention_mask=is_real.long()).logits[is_real]
    logits = task(tokens)[is_real][:, : expected.size(1)]
    torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)
