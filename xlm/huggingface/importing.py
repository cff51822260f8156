"""Importing a Hugging Face model as an in-memory checkpoint, which then works as any other."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from xlm import registry
from xlm.checkpoint import Checkpoint, describe_model
from xlm.config import TrainOptions, options_class
from xlm.data.languages import Languages
from xlm.errors import CheckpointError, OptionError, require
from xlm.finetune.vocabulary import resized
from xlm.huggingface.convert import Unsupported, read_config, their_name, to_ours
from xlm.huggingface.families import FAMILIES, LABELLING_TASKS, Family
from xlm.huggingface.repository import Repository
from xlm.nn.transformer import VOCABULARY_WEIGHTS, Transformer, TransformerConfig
from xlm.text.imported import Imported
from xlm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# For each of SPECIALS: the tokenizer settings that may name its token, and its usual strings.
_ROLES = {
    "<eos>": (("eos_token", "sep_token"), ("[SEP]", "</s>")),
    "<bos>": (("bos_token", "cls_token"), ("[CLS]", "<s>")),
    "<sep>": (("sep_token",), ("[SEP]", "</s>")),
    "<unk>": (("unk_token",), ("[UNK]", "<unk>")),
    "<mask>": (("mask_token",), ("[MASK]", "<mask>")),
    "<pad>": (("pad_token",), ("[PAD]", "<pad>")),
}
_MAY_SHARE_A_TOKEN = ("<bos>", "<sep>")
_BERT_TOKENIZERS = [f"{a}BertTokenizer{b}" for a in ("", "Distil") for b in ("", "Fast")]
_ENCODER_DECODERS = ("m2m_100", "nllb-moe", "marian", "mbart", "bart", "t5", "mt5")
_ONE_STACK = (
    " An encoder-decoder such as NLLB does not fit xlm's single stack. To learn from one, "
    "translate your plain text with it in transformers, and train on those pairs with --synthetic."
)


def import_model(name: str) -> Checkpoint:
    repository = Repository(name)
    given = repository.config
    try:
        config = read_config(given)
        options = _options(config, given)
    except Unsupported as reason:
        is_seq2seq = given.get("is_encoder_decoder") or given.get("model_type") in _ENCODER_DECODERS
        raise CheckpointError(
            f"xlm cannot run {repository.name}: {reason}. It imports the usual forms of "
            f"{', '.join(FAMILIES)}.{_ONE_STACK if is_seq2seq else ''}"
        ) from None
    except (KeyError, TypeError, ValueError, ArithmeticError, OptionError) as error:
        reason_given = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise repository.damaged("config.json", reason_given) from error
    tokenizer = _tokenizer(repository)
    hf_state = repository.weights()
    if config.tied_embed and _has_own_head(hf_state, FAMILIES[given["model_type"]]):
        config = dataclasses.replace(config, tied_embed=False)  # as transformers does
        options = dataclasses.replace(options, tied_embed=False)
    task, labels, head = _labelling_head(hf_state, given)
    weights = _weights(repository, hf_state, config, tokenizer, expects_head=not labels) | head
    if labels:
        options = options.of(vars(options) | {"task": task, "labels": labels})
    languages = Languages()
    if options.lang_embed:
        by_id = {i: name for name, i in given.get("lang2id", {}).items()}
        languages = Languages(tuple(by_id.get(i, f"lang{i}") for i in range(config.segments)))
    config = dataclasses.replace(config, vocab_size=len(tokenizer))
    imported = _description(repository, tokenizer)
    state = describe_model(options, config, weights, tokenizer, languages, imported)
    return Checkpoint.in_memory(repository.path, state, tokenizer)


def _description(repository: Repository, tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the metadata that exporting restores. Tokens are strings, as trimming changes ids."""
    settings = repository.json("tokenizer_config.json")
    if template := repository.file("chat_template.jinja"):
        settings["chat_template"] = template.read_text("utf-8", "replace")
    padding = settings.get("pad_token")
    stops = repository.json("generation_config.json").get("eos_token_id")
    return {
        "name": None if repository.is_local else repository.name,
        "config": repository.config,
        "chat_template": settings.get("chat_template"),
        "pad_token": padding.get("content") if isinstance(padding, dict) else padding,
        "stops": [
            t for i, t in enumerate(tokenizer.tokens) if isinstance(stops, list) and i in stops
        ],
    }


def _options(config: TransformerConfig, given: dict[str, Any]) -> TrainOptions:
    classes = FAMILIES[given["model_type"]].classes
    task = "causal" if given.get("is_decoder") or given.get("causal") else next(iter(classes))
    return options_class()(
        task=task,
        architecture=config.architecture,
        embed_dim=config.embed_dim,
        hidden_dim=config.intermediate_size * 3 // 2
        if config.switches.is_gated
        else config.intermediate_size,
        layers=config.layers,
        heads=config.heads,
        tied_embed=config.tied_embed,
        lang_embed=config.architecture == "xlm" and config.segments > 0,
        dropout=config.dropout,
        bptt_len=min(TrainOptions.bptt_len, config.context // 2),
        lines="document" if task == "causal" else "sentences",  # as they were pretrained
    )


def _labelling_head(
    hf_state: dict[str, Tensor], given: dict[str, Any]
) -> tuple[str, tuple[str, ...], dict[str, Tensor]]:
    """Return the task, its labels and its head, if the model is a classifier or a tagger."""
    family = FAMILIES[given["model_type"]]
    kind = next(
        (k for k, name in family.classes.items() if given.get("architectures") == [name]), ""
    )
    if (task := LABELLING_TASKS.get(kind, "")) not in registry.TASKS:
        return "", (), {}
    names, pooling = family.head_of(kind), family.pooling if kind == "classifier" else {}
    head = {f"tasks.{task}.{n}": hf_state[key] for n, key in names.items() if key in hf_state}
    count, written = len(head.get(f"tasks.{task}.output.bias", ())), given.get("id2label")
    named = written if isinstance(written, dict) else {}
    labels = tuple(str(named.get(str(i)) or f"LABEL_{i}") for i in range(count))
    if (
        len(head) < len(names)
        or len({*labels}) < max(2, count)
        or given.get("problem_type") not in (None, "single_label_classification")
        or any(given.get(key) != value for key, value in pooling.items())
    ):
        log.warning("Its head for labels is not of a kind that xlm has, and is left out.")
        return "", (), {}
    return task, labels, head


def _has_own_head(hf_state: dict[str, Tensor], family: Family) -> bool:
    tables = to_ours(hf_state, ["embedding.weight", "head.weight"], family)
    return len(tables) == 2 and not torch.equal(*tables.values())


def _weights(
    repository: Repository,
    hf_state: dict[str, Tensor],
    config: TransformerConfig,
    tokenizer: Tokenizer,
    expects_head: bool,
) -> dict[str, Tensor]:
    family, types = FAMILIES[repository.config["model_type"]], len(tokenizer.splitter.tokens)
    if types > config.vocab_size:
        raise CheckpointError(
            f"{repository.name} has {types:,} tokens but embeddings for {config.vocab_size:,}. Its "
            "tokenizer.json belongs to another model, or tokens were added to it alone."
        )
    with torch.device("meta"):
        shapes = {n: w.shape for n, w in Transformer(config, skip_init=True).state_dict().items()}
    weights = to_ours(hf_state, list(shapes), family)
    lacks_lm_head = config.switches.head == "dense" and "before_head.0.weight" not in weights
    if lacks_lm_head and expects_head:
        log.warning(
            "%s was saved without its language-model head. It needs training before it can "
            "predict a token.",
            repository.name,
        )
    if (lacks_lm_head or not expects_head) and "embedding.weight" in weights:
        new = _new_head(config) | {"head.weight": weights["embedding.weight"]}
        weights = {name: new[name] for name in new.keys() & shapes} | weights
    for name, shape in shapes.items():
        if name not in weights or weights[name].shape != shape:
            fault = "is not of the size in config.json" if name in weights else "is missing"
            raise repository.damaged("the weights", f"{their_name(name, family)} {fault}")
    for name in weights.keys() & VOCABULARY_WEIGHTS:  # some models pad their embedding matrix
        weights[name] = resized(weights[name][:types], len(tokenizer))
    return {f"transformer.{name}": weight for name, weight in weights.items()}


def _new_head(config: TransformerConfig) -> dict[str, Tensor]:
    width = config.embed_dim
    return {
        "before_head.0.weight": torch.eye(width),
        "before_head.0.bias": torch.zeros(width),
        "before_head.2.weight": torch.ones(width),
        "before_head.2.bias": torch.zeros(width),
        "output_bias": torch.zeros(config.vocab_size),
    }


def import_tokenizer(name: str) -> Tokenizer:
    return _tokenizer(Repository(name))


def _tokenizer(repository: Repository) -> Tokenizer:
    tokenizers = require("tokenizers", "a Hugging Face vocabulary")
    settings = repository.json("special_tokens_map.json") | repository.json("tokenizer_config.json")
    if not (path := repository.file("tokenizer.json") or _word_pieces(repository, settings)):
        raise CheckpointError(
            f"{repository.name} has no tokenizer.json. With transformers, load the model and its "
            "AutoTokenizer, call save_pretrained(FOLDER) on both, and name that folder."
        )
    try:
        if path.name == "vocab.txt":
            text = tokenizers.BertWordPieceTokenizer(
                str(path),
                handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
                strip_accents=settings.get("strip_accents"),
            ).to_str()
        else:
            text = path.read_text("utf-8-sig")
        backend = tokenizers.Tokenizer.from_str(text)
        backend.no_padding()
        backend.no_truncation()
        if "do_lower_case" in settings and hasattr(backend.normalizer, "lowercase"):
            backend.normalizer.lowercase = settings["do_lower_case"]  # as transformers does
        names = _special_names(backend, settings, repository.config)
        spec = json.loads(backend.to_str())  # in the current format, however old the file is
        return Tokenizer(Imported.of(spec, names))
    except Exception as error:  # tokenizers raises nothing narrower
        raise repository.damaged(path.name, error) from error


def _word_pieces(repository: Repository, settings: dict[str, Any]) -> Path | None:
    """Return the vocab.txt of an older BERT, if its tokenizer is the usual one."""
    given = repository.config | settings
    is_usual = given.get("tokenizer_class") in (None, *_BERT_TOKENIZERS)
    is_bert = given.get("model_type") in ("bert", "distilbert")
    return repository.file("vocab.txt") if is_bert and is_usual else None


def _special_names(
    backend: Any, settings: dict[str, Any], config: dict[str, Any]
) -> dict[str, str]:
    """Map xlm's special tokens to the model's, avoiding ambiguity such as padding with <eos>."""
    specials = {t.content for t in backend.get_added_tokens_decoder().values() if t.special}
    names: dict[str, str] = {}
    for role, (keys, spellings) in _ROLES.items():
        declared = [t["content"] if isinstance(t, dict) else t for t in map(settings.get, keys)]
        candidates = [*filter(None, declared), *filter(specials.__contains__, spellings), role]
        if role in ("<eos>", "<bos>") and isinstance(i := config.get(f"{keys[0]}_id"), int):
            candidates += specials & {backend.id_to_token(max(0, i))}
        for token in candidates:
            is_free = role in _MAY_SHARE_A_TOKEN or token not in names.values()
            if is_free and backend.token_to_id(token) is not None:
                names.setdefault(role, token)
    backend.add_special_tokens(sorted({*names.values()} - specials))
    return names
