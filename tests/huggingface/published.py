"""Tiny random models of each family, saved by transformers as a published one would be."""

import json
from pathlib import Path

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
from xlm.sample import sample_pairs
from xlm.text.imported import BYTE_TOKENS

TEXT = [text for pair in sample_pairs(("en", "de"), 200, seed=7) for text in pair]
_ROBERTA = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_SIZE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
_BERT = _SIZE | {"intermediate_size": 24, "max_position_embeddings": 300}
_LLAMA = _BERT | {"num_key_value_heads": 2}
_DISTILBERT = {"dim": 16, "n_layers": 2, "n_heads": 4, "hidden_dim": 24}
# Its window is far shorter than a sentence.
_MODERNBERT = _BERT | {"num_hidden_layers": 4, "local_attention": 6, "pad_token_id": 1}
_MODERNBERT |= {"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
_STRETCH = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


def _bytes(specials):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=specials, initial_alphabet=alphabet
    )
    tokenizer.train_from_iterator(TEXT, trainer)
    return tokenizer


def _gpt2():
    names = ("bos_token", "eos_token", "unk_token", "pad_token")
    return _bytes(["<|endoftext|>"]), dict.fromkeys(names, "<|endoftext|>")


def _roberta(tokenizer=None):
    tokenizer = tokenizer or _bytes(_ROBERTA)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return tokenizer, {}


def _unigram():
    tokenizer = Tokenizer(models.Unigram())
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Sequence(steps),
        decoders.Metaspace(),
    )
    trainer = trainers.UnigramTrainer(
        vocab_size=300, special_tokens=_ROBERTA, unk_token="<unk>", initial_alphabet=list("<>/жя")
    )
    tokenizer.train_from_iterator(TEXT, trainer)
    return _roberta(tokenizer)


def _wordpiece():
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    specials = ["[PAD]", "[unused1]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    trainer = trainers.WordPieceTrainer(vocab_size=300, special_tokens=specials)
    tokenizer.train_from_iterator(TEXT, trainer)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 4), ("[CLS]", 3))
    return tokenizer, {}


def _llama():
    """As Llama 2's: spaces are marks, one is put before the text, and bytes spell the rest."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    specials = ["<unk>", "<s>", "</s>", *BYTE_TOKENS]
    learner.train_from_iterator(TEXT, trainers.BpeTrainer(vocab_size=450, special_tokens=specials))
    tokenizer = Tokenizer(learner.model)
    tokenizer.model.byte_fallback = True
    tokenizer.add_special_tokens(specials[:3])
    marking = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(marking)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", "<s> $A <s> $B", [("<s>", 1)]
    )
    return tokenizer, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


# Our name for it: the class, its settings and its tokenizer.
MODELS = {
    "gpt2": ("GPT2LMHeadModel", _SIZE | {"n_positions": 300}, _gpt2),
    "llama": ("LlamaForCausalLM", _BERT, _llama),
    "llama3": ("LlamaForCausalLM", _LLAMA | {"rope_parameters": _STRETCH}, _gpt2),
    "mistral": ("MistralForCausalLM", _LLAMA | {"sliding_window": 200}, _llama),
    "qwen2": ("Qwen2ForCausalLM", _LLAMA | {"tie_word_embeddings": True}, _gpt2),
    "qwen3": ("Qwen3ForCausalLM", _LLAMA | {"head_dim": 6}, _gpt2),
    "distilbert": ("DistilBertForMaskedLM", _DISTILBERT, _wordpiece),
    "modernbert": ("ModernBertForMaskedLM", _MODERNBERT, _roberta),
    "bert": ("BertForMaskedLM", _BERT, _wordpiece),
    "untied-bert": ("BertForMaskedLM", _BERT | {"tie_word_embeddings": False}, _wordpiece),
    "roberta": ("RobertaForMaskedLM", _BERT | {"type_vocab_size": 1}, _roberta),
    "xlm-roberta": ("XLMRobertaForMaskedLM", _BERT | {"type_vocab_size": 1}, _unigram),
    "camembert": ("CamembertForMaskedLM", _BERT | {"type_vocab_size": 1}, _unigram),
}
CAUSAL = [name for name, (kind, _, _) in MODELS.items() if "Masked" not in kind]


def save(name, folder, head="ForMaskedLM", **more):
    kind, settings, make_tokenizer = MODELS[name]
    kind, settings = kind.replace("ForMaskedLM", head), settings | more
    backend, specials = make_tokenizer()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **specials).save_pretrained(
        folder
    )
    ids = {f"{key}_id": backend.token_to_id(token) for key, token in specials.items()}
    ids.pop("pad_token_id", None)
    model_class = getattr(transformers, kind)
    config = model_class.config_class(vocab_size=backend.get_vocab_size(), **settings, **ids)
    randomised(model_class(config)).save_pretrained(folder)
    return str(folder)


def edit_json(path, **changes):
    content = json.loads(Path(path).read_bytes())
    write(path, json.dumps(content | changes))


def open_folder(folder):
    """The model and the tokenizer, as transformers opens them. No weight may be missing."""
    (kind,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model, report = getattr(transformers, kind).from_pretrained(
        folder, output_loading_info=True, dtype=torch.float32
    )
    assert not report["missing_keys"]
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def assert_same_logits(task, theirs, rows, tolerance=1e-4):
    """On a padded batch. Ours may end in control tokens that theirs lacks."""
    tokens = torch.nn.utils.rnn.pad_sequence(
        list(map(torch.tensor, rows)), batch_first=True, padding_value=task.tokenizer.pad_id
    )
    real = tokens != task.tokenizer.pad_id
    padding = theirs.config.pad_token_id or 0
    expected = theirs(tokens.masked_fill(~real, padding), attention_mask=real.long()).logits[real]
    found = task(tokens)[real][:, : expected.size(1)]
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
