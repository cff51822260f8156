"""Importing a Hugging Face model as an in-memory checkpoint, which then works as any other."""

import dataclasses
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from xlm.checkpoint import Checkpoint, describe_model
from xlm.config import TrainOptions, options_class
from xlm.data.languages import Languages
from xlm.errors import CheckpointError, OptionError, require
from xlm.finetune.vocabulary import resized
from xlm.huggingface.convert import Unsupported, from_hf_weights, hf_weight_name, read_config
from xlm.huggingface.families import FAMILIES, LABELLING_TASKS, Family
from xlm.huggingface.repository import Repository
from xlm.nn.transformer import VOCABULARY_WEIGHTS, Transformer, TransformerConfig
from xlm.text.imported import Imported
from xlm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# The config.json of these often leaves out `is_encoder_decoder`, which is their default.
_ENCODER_DECODERS = ("m2m_100", "nllb-moe", "marian", "mbart", "bart", "t5", "mt5")
_ENCODER_DECODER_ADVICE = (
    " An encoder-decoder such as NLLB does not fit xlm's single stack. To learn from one, "
    "translate your plain text with it in transformers, and train on those pairs with --synthetic."
)
# The classes that read a vocab.txt as BertWordPieceTokenizer does. A Japanese BERT's does not.
_WORD_PIECE_TOKENIZERS = (
    "BertTokenizer",
    "BertTokenizerFast",
    "DistilBertTokenizer",
    "DistilBertTokenizerFast",
)


@dataclass(frozen=True)
class _Role:
    """Where to look for the model's token that does the job of one of xlm's special tokens."""

    settings: tuple[str, ...]  # the keys of tokenizer_config.json that may name it
    spellings: tuple[str, ...]  # how BERT and RoBERTa spell it
    id_key: str | None = None  # the key of config.json that may hold its id
    may_share: bool = False  # whether a token that already has a role will do


# Earlier roles choose first. So a model that pads with its <eos> gets a new token for padding.
_ROLES = {
    "<eos>": _Role(("eos_token", "sep_token"), ("[SEP]", "</s>"), id_key="eos_token_id"),
    "<bos>": _Role(
        ("bos_token", "cls_token"), ("[CLS]", "<s>"), id_key="bos_token_id", may_share=True
    ),
    "<sep>": _Role(("sep_token",), ("[SEP]", "</s>"), may_share=True),
    "<unk>": _Role(("unk_token",), ("[UNK]", "<unk>")),
    "<mask>": _Role(("mask_token",), ("[MASK]", "<mask>")),
    "<pad>": _Role(("pad_token",), ("[PAD]", "<pad>")),
}


@dataclass(frozen=True)
class _LabelHead:
    """The head of a published classifier or tagger."""

    task: str
    labels: tuple[str, ...]
    weights: dict[str, Tensor]  # named as in a checkpoint


def import_model(name: str) -> Checkpoint:
    """Convert the model in a folder, or with that id on the hub."""
    repository = Repository(name)
    config, options = _read_settings(repository)
    tokenizer = _read_tokenizer(repository)
    hf_weights = repository.weights()

    family = FAMILIES[repository.config["model_type"]]
    if config.tied_embed and _has_untied_head(hf_weights, family):
        # transformers too believes the weights rather than config.json.
        config = dataclasses.replace(config, tied_embed=False)
        options = dataclasses.replace(options, tied_embed=False)

    label_head = _read_label_head(hf_weights, repository.config, family)
    weights, lacks_lm_head = _transformer_weights(repository, hf_weights, config, tokenizer)
    if label_head:
        weights |= label_head.weights
        options = options.of(vars(options) | {"task": label_head.task, "labels": label_head.labels})

    languages = Languages()
    if options.lang_embed:
        languages = _read_languages(repository.config, config.segments)
    state = describe_model(
        options=options,
        config=dataclasses.replace(config, vocab_size=len(tokenizer)),
        weights=weights,
        tokenizer=tokenizer,
        languages=languages,
        imported=_describe_origin(repository, tokenizer),
    )
    state["untrained_head"] = lacks_lm_head and not label_head
    if state["untrained_head"]:
        log.info("%s was saved without its language-model head, and gets a new one.", name)
    return Checkpoint.in_memory(repository.path, state, tokenizer)


def import_tokenizer(name: str) -> Tokenizer:
    """Convert only the tokenizer, which works also for a model that xlm cannot run."""
    return _read_tokenizer(Repository(name))


# Settings


def _read_settings(repository: Repository) -> tuple[TransformerConfig, TrainOptions]:
    hf_config = repository.config
    try:
        config = read_config(hf_config)
        return config, _train_options(config, hf_config)
    except Unsupported as reason:
        message = (
            f"xlm cannot run {repository.name}: {reason}. It imports the usual forms of "
            f"{', '.join(FAMILIES)}."
        )
        if hf_config.get("is_encoder_decoder") or hf_config.get("model_type") in _ENCODER_DECODERS:
            message += _ENCODER_DECODER_ADVICE
        raise CheckpointError(message) from None
    except KeyError as error:
        raise repository.damaged("config.json", f"it lacks {error}") from error
    except (TypeError, ValueError, ArithmeticError, OptionError) as error:
        raise repository.damaged("config.json", error) from error


def _train_options(config: TransformerConfig, hf_config: dict[str, Any]) -> TrainOptions:
    """Return the options with which xlm would have trained such a model."""
    task = FAMILIES[hf_config["model_type"]].pretrained_as
    if hf_config.get("is_decoder") or hf_config.get("causal"):  # BERT's key, and XLM's
        task = "causal"
    hidden_dim = config.intermediate_size
    if config.switches.is_gated:
        # For equally many weights, a gated layer's three matrices are 2/3 of --hidden-dim wide.
        hidden_dim = config.intermediate_size * 3 // 2
    return options_class()(
        task=task,
        architecture=config.architecture,
        embed_dim=config.embed_dim,
        hidden_dim=hidden_dim,
        layers=config.layers,
        heads=config.heads,
        tied_embed=config.tied_embed,
        lang_embed=config.architecture == "xlm" and config.segments > 0,
        dropout=config.dropout,
        bptt_len=min(TrainOptions.bptt_len, config.context // 2),  # with room for special tokens
        lines="document" if task == "causal" else "sentences",  # as such models are pretrained
    )


def _read_languages(hf_config: dict[str, Any], count: int) -> Languages:
    """Name the rows of XLM's language embeddings."""
    name_by_id = {i: name for name, i in hf_config.get("lang2id", {}).items()}
    return Languages(tuple(name_by_id.get(i, f"lang{i}") for i in range(count)))


def _describe_origin(repository: Repository, tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the metadata that exporting restores. Tokens are strings, as trimming changes ids."""
    settings = repository.json("tokenizer_config.json")
    chat_template = settings.get("chat_template")
    template_file = repository.file("chat_template.jinja")
    if template_file:
        chat_template = template_file.read_text("utf-8", "replace")

    stop_tokens = []
    stop_ids = repository.json("generation_config.json").get("eos_token_id")
    if isinstance(stop_ids, list):  # A single id is the tokenizer's <eos>.
        stop_tokens = [token for i, token in enumerate(tokenizer.tokens) if i in stop_ids]
    return {
        "name": None if repository.is_local else repository.name,
        "config": repository.config,
        "chat_template": chat_template,
        "pad_token": _declared_token(settings, "pad_token"),
        "stops": stop_tokens,
    }


# Weights


def _has_untied_head(hf_weights: dict[str, Tensor], family: Family) -> bool:
    tables = from_hf_weights(hf_weights, ["embedding.weight", "head.weight"], family)
    return len(tables) == 2 and not torch.equal(tables["embedding.weight"], tables["head.weight"])


def _read_label_head(
    hf_weights: dict[str, Tensor], hf_config: dict[str, Any], family: Family
) -> _LabelHead | None:
    """Return the model's head, if it is a classifier or a tagger of a kind that xlm has."""
    kind = _labelling_kind(hf_config, family)
    if kind is None:
        return None
    task = LABELLING_TASKS[kind]
    names = family.label_head_names(kind)
    if all(hf_name in hf_weights for hf_name in names.values()):
        labels = _label_names(hf_config, count=len(hf_weights[names["output.bias"]]))
        if _chooses_one_label(hf_config, labels) and _pools_as_xlm(hf_config, family, kind):
            weights = {f"tasks.{task}.{name}": hf_weights[names[name]] for name in names}
            return _LabelHead(task, labels, weights)
    log.warning("Its head for labels is not of a kind that xlm has, and is left out.")
    return None


def _labelling_kind(hf_config: dict[str, Any], family: Family) -> str | None:
    for kind in LABELLING_TASKS:
        if kind in family.classes and hf_config.get("architectures") == [family.classes[kind]]:
            return kind
    return None


def _label_names(hf_config: dict[str, Any], count: int) -> tuple[str, ...]:
    id2label = hf_config.get("id2label")
    if not isinstance(id2label, dict):
        id2label = {}
    # JSON's keys are strings. LABEL_0 is what transformers calls a label without a name.
    return tuple(str(id2label.get(str(i)) or f"LABEL_{i}") for i in range(count))


def _chooses_one_label(hf_config: dict[str, Any], labels: tuple[str, ...]) -> bool:
    """Whether the head picks one of several distinct labels. One of a single output regresses."""
    if hf_config.get("problem_type") not in (None, "single_label_classification"):
        return False
    return len(labels) >= 2 and len(set(labels)) == len(labels)


def _pools_as_xlm(hf_config: dict[str, Any], family: Family, kind: str) -> bool:
    if kind == "tagger":  # It does not pool.
        return True
    return all(hf_config.get(key) == value for key, value in family.pooling.items())


def _transformer_weights(
    repository: Repository,
    hf_weights: dict[str, Tensor],
    config: TransformerConfig,
    tokenizer: Tokenizer,
) -> tuple[dict[str, Tensor], bool]:
    """Return the transformer's weights, as a checkpoint names them, and whether its head is new."""
    family = FAMILIES[repository.config["model_type"]]
    published_tokens = len(tokenizer.splitter.tokens)
    if published_tokens > config.vocab_size:
        raise CheckpointError(
            f"{repository.name} has {published_tokens:,} tokens but embeddings for "
            f"{config.vocab_size:,}. Its tokenizer.json belongs to another model, or tokens were "
            "added to it alone."
        )
    with torch.device("meta"):
        expected = Transformer(config, skip_init=True).state_dict()
    weights = from_hf_weights(hf_weights, list(expected), family)

    # Classifiers, taggers and bare encoders are saved without a language-model head.
    is_labeller = _labelling_kind(repository.config, family) is not None
    is_bare = config.switches.head == "dense" and "before_head.0.weight" not in weights
    lacks_lm_head = is_labeller or is_bare
    if lacks_lm_head and "embedding.weight" in weights:
        for name, weight in _new_lm_head(config, weights["embedding.weight"]).items():
            if name in expected:
                weights.setdefault(name, weight)

    for name, expected_weight in expected.items():
        if name not in weights or weights[name].shape != expected_weight.shape:
            fault = "is not of the size in config.json" if name in weights else "is missing"
            raise repository.damaged("the weights", f"{hf_weight_name(name, family)} {fault}")

    # Some models pad their embedding matrix. Drop those rows, and add xlm's special tokens.
    for name in VOCABULARY_WEIGHTS:
        if name in weights:
            weights[name] = resized(weights[name][:published_tokens], len(tokenizer))
    return {f"transformer.{name}": weight for name, weight in weights.items()}, lacks_lm_head


def _new_lm_head(config: TransformerConfig, embeddings: Tensor) -> dict[str, Tensor]:
    """Return a head that alters the hidden states little, and compares them to the embeddings."""
    width = config.embed_dim
    return {
        "before_head.0.weight": torch.eye(width),
        "before_head.0.bias": torch.zeros(width),
        "before_head.2.weight": torch.ones(width),
        "before_head.2.bias": torch.zeros(width),
        "head.weight": embeddings,
        "output_bias": torch.zeros(config.vocab_size),
    }


# The tokenizer


def _read_tokenizer(repository: Repository) -> Tokenizer:
    tokenizers = require("tokenizers", "a Hugging Face vocabulary")
    settings = repository.json("special_tokens_map.json") | repository.json("tokenizer_config.json")
    path = _tokenizer_file(repository, settings)
    try:
        if path.name == "vocab.txt":
            word_pieces = tokenizers.BertWordPieceTokenizer(
                str(path),
                handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
                strip_accents=settings.get("strip_accents"),
            )
            text = word_pieces.to_str()
        else:
            text = path.read_text("utf-8-sig")
        backend = tokenizers.Tokenizer.from_str(text)
        backend.no_padding()
        backend.no_truncation()
        if "do_lower_case" in settings and hasattr(backend.normalizer, "lowercase"):
            # In transformers too, this setting overrides tokenizer.json.
            backend.normalizer.lowercase = settings["do_lower_case"]
        tokens_by_role = _assign_special_tokens(backend, settings, repository.config)
        spec = json.loads(backend.to_str())  # in the current format, however old the file is
        return Tokenizer(Imported.of(spec, tokens_by_role))
    except Exception as error:  # tokenizers raises nothing narrower.
        raise repository.damaged(path.name, error) from error


def _tokenizer_file(repository: Repository, settings: dict[str, Any]) -> Path:
    """Return the tokenizer.json, or else the vocab.txt of an older BERT."""
    path = repository.file("tokenizer.json")
    if path is None and _has_word_piece_tokenizer(repository.config | settings):
        repository.fetch(["vocab.txt"], "vocabulary")
        path = repository.file("vocab.txt")
    if path is None:
        raise CheckpointError(
            f"{repository.name} has no tokenizer.json. With transformers, load the model and its "
            "AutoTokenizer, call save_pretrained(FOLDER) on both, and name that folder."
        )
    return path


def _has_word_piece_tokenizer(settings: dict[str, Any]) -> bool:
    if settings.get("model_type") not in ("bert", "distilbert"):
        return False
    tokenizer_class = settings.get("tokenizer_class")
    return tokenizer_class is None or tokenizer_class in _WORD_PIECE_TOKENIZERS


def _assign_special_tokens(
    backend: Any, settings: dict[str, Any], hf_config: dict[str, Any]
) -> dict[str, str]:
    """Map xlm's special tokens to the model's, and mark those as special in `backend`."""
    added_tokens = backend.get_added_tokens_decoder().values()
    marked_special = {token.content for token in added_tokens if token.special}
    tokens_by_role: dict[str, str] = {}
    for name, role in _ROLES.items():
        # The candidates, best first: declared, spelt the customary way, spelt as in xlm, by id.
        candidates = [_declared_token(settings, key) for key in role.settings]
        candidates += [spelling for spelling in role.spellings if spelling in marked_special]
        candidates.append(name)
        token_id = hf_config.get(role.id_key) if role.id_key else None
        if isinstance(token_id, int):
            token_with_id = backend.id_to_token(max(0, token_id))  # Some configs say -1.
            if token_with_id in marked_special:
                candidates.append(token_with_id)

        for token in candidates:
            is_free = role.may_share or token not in tokens_by_role.values()
            if token and is_free and backend.token_to_id(token) is not None:
                tokens_by_role[name] = token
                break
    backend.add_special_tokens(sorted(set(tokens_by_role.values()) - marked_special))
    return tokens_by_role


def _declared_token(settings: dict[str, Any], key: str) -> str | None:
    """Return a token of tokenizer_config.json, where it is a string or an object with options."""
    token = settings.get(key)
    return token.get("content") if isinstance(token, dict) else token
