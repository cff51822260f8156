"""The options of `xlm train`.

A default here is the last resort. `training/resolve.py` lays over it what is fitted to the data,
the task's defaults, --init, the preset and the flags.
"""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from xlm import registry
from xlm.config.fields import Options, flag, option
from xlm.errors import OptionError

AUTO = "auto"  # the preset that sets nothing, so that `training/auto.py` fits all that it can
BUDGETS = ("max_epoch", "max_update", "max_minutes")
DATA_OPTIONS = ("train", "valid", "synthetic")  # those whose values are data arguments
TOKENIZER_KINDS = ("bpe", "unigram", "word", "char")
VOCABULARY_CHANGES = ("extend_vocab", "trim_vocab", "strip_accents")

DEFAULT_EPOCHS = 10
DEFAULT_BATCH_TOKENS = 2048
DEFAULT_CONTRASTIVE = 2.0
DEFAULT_ADAPTER_WIDTH = 64
DEFAULT_RATES = {"muon": 0.01, "adamw": 0.002, "adam": 0.002, "sgd": 0.2, "adagrad": 0.01}
_ADAM_REFERENCE_WIDTH = 256  # Adam's best rate falls in proportion to the width beyond this
# Lower rates for a pretrained Hugging Face model, to limit catastrophic forgetting.
FINE_TUNING_RATES = {"muon": 2e-4, "adamw": 5e-5, "adam": 5e-5, "sgd": 2e-3, "adagrad": 5e-4}
# An adapter starts from nothing, and so takes a far higher rate than its base would.
ADAPTER_RATES = {"muon": 0.02, "adamw": 1e-3, "adam": 1e-3, "sgd": 0.02, "adagrad": 5e-3}

COLUMNS_HELP = "columns of a table to read, by name or by number from 1; a label comes last"
ENCODING_HELP = "text encoding of the files that are not UTF-8 (default: detected)"
TRUST_DATA_HELP = (
    "take the data as it is, where it would be refused as misaligned, swapped or damaged"
)
_FITTED = "fitted to the data, else {}"
_PAIR_LENGTH_HELP = "{}, or more to fit long pairs, as far as the model's context allows"


class TrainOptions(Options):
    """A task with flags of its own subclasses this, as its `Options`."""

    # fmt: off
    task: str = option(
        "causal", f"{', '.join(registry.TASKS)} or my_module:MyTask; join with + to mix", "TASK",
        group="Most runs", fixed=True)
    train: tuple[str, ...] = option(
        (), "training data: text (corpus.txt, en=wiki.txt) or pairs (en,de=pairs.tsv, train.en "
        "train.de) (default: the built-in synthetic sample)", "DATA")
    valid: tuple[str, ...] = option(
        (), "validation data (default: a small slice held out of --train)", "DATA")
    savedir: str = option("./checkpoints", "the run folder", "DIR", once=True)
    preset: str | None = option(
        None, "a size (tiny, small, base, large), a recipe (plain, unsupervised, multi30k, "
        "xlm-paper) or a TOML file; flags override it", "NAME|FILE",
        default_help="auto, which fits the model to the data; tiny on the built-in sample")
    max_epoch: int | None = option(
        None, "epochs to train, resumes included; 0 is no limit", least=0,
        default_help="without another budget, " + _FITTED.format(DEFAULT_EPOCHS))
    max_minutes: float | None = option(
        None, "minutes to train, without start-up, validation and saving; 0 is no limit", least=0)
    re_training: str | None = option(
        None, "resume from a checkpoint, from a run folder's last one, or with 'auto' from "
        "--savedir if it holds a run", "CKPT", once=True)
    init: str | None = option(
        None, "fine-tune a checkpoint, or a Hugging Face folder or name, by default on its own "
        f"task. A Hugging Face model gets adamw at {FINE_TUNING_RATES['adamw']:g} and 15% masking",
        "CKPT", fixed=True)
    vocab_size: int = option(
        8000, "largest size of a new vocabulary; 0 is no limit", least=0, most=1e9, fixed=True,
        inherited=True, default_help=_FITTED + "; 0 for words")
    device: str = option(
        "auto", "auto (a CUDA GPU if there is one), cpu, cuda, cuda:N or mps", "DEVICE", once=True)
    seed: int = option(1, "random seed", least=0, fixed=True)

    lines: str = option(
        "sentences", "sentences: trimmed lines in one stream; document: keep newlines and "
        "spacing; records: train on each line alone", group="Data",
        choices=("sentences", "document", "records"), fixed=True, inherited=True)
    columns: tuple[str, ...] = option((), COLUMNS_HELP, "COLUMN", numbered=True)
    labels: tuple[str, ...] = option(
        (), "the labels of a classifier or a tagger, in order (default: those of --train, sorted)",
        "LABEL", fixed=True, numbered=True)
    ngrams: bool | None = option(
        None, "add the floor, a linear model on character n-grams, to the finished classifier or "
        "tagger. transformers cannot run such a mixture",
        default_help="on; for a Hugging Face model, only if the floor beats it", fixed=True)
    word_shapes: tuple[str, ...] = option(
        (), "which marks stay within a tagger's words, by which it splits raw text", "SHAPE",
        fixed=True, derived=True)
    encoding: str | None = option(None, ENCODING_HELP, "NAME")
    trust_data: bool = option(False, TRUST_DATA_HELP)
    train_on_all: bool = option(
        False, "train on all that --train names: also a folder's dev and test files, and rows that "
        "are in --valid too", fixed=True)
    is_stage: bool = option(
        False, "whether the run is a stage of a recipe, whose data was checked for all stages",
        once=True, derived=True)
    cache_dir: str | None = option(
        None, "where tokenized corpora are kept", "DIR",
        default_help="$XLM_CACHE, else the system's cache folder, such as ~/.cache/xlm")
    lang_alpha: float = option(
        0.7, "sample languages by share^alpha: 1 is by their size, 0 is uniformly", least=0, most=1,
        fixed=True)
    bptt_len: int = option(
        128, "sequence length (context window), in tokens", least=2, most=1e18, fixed=True,
        inherited=True,
        default_help="{}, or more to fit the rows of classify, table and --lines records")
    src_minlen: int = option(1, "drop pairs with fewer source tokens", least=1, fixed=True)
    src_maxlen: int = option(
        256, "drop pairs with more source tokens", least=1, fixed=True,
        default_help=_PAIR_LENGTH_HELP)
    tgt_minlen: int = option(1, "drop pairs with fewer target tokens", least=1, fixed=True)
    tgt_maxlen: int = option(
        256, "drop pairs with more target tokens", least=1, fixed=True,
        default_help=_PAIR_LENGTH_HELP)

    tokenizer: str | None = option(
        None, "bpe, unigram, word, char, or the path of a sentencepiece model, text.field, "
        "checkpoint or Hugging Face model (default: bpe)", "KIND|FILE", group="Vocabulary",
        fixed=True)
    min_freq: int | None = option(
        None, "keep words seen this often; implies a word vocabulary, in lower case unless the "
        "task is tag (default: 1)", least=1, fixed=True)
    subword_dropout: float = option(
        0.0, "split each training token into smaller ones with this probability, anew at each pass",
        "P", least=0, most=1, default_help="fitted to the data for causal, else {}")
    embed_path: str | None = option(
        None, "initialize embeddings from GloVe, word2vec or fastText text vectors; implies "
        "--tokenizer word", "VECTORS", fixed=True)
    count_init: bool = option(
        False, "initialize a new llama model's embeddings from the text's bigram counts",
        fixed=True,
        default_help="on with muon, on up to 4M tokens: for masked, for a translator, and for "
        "causal on one language")
    topic_share: float = option(
        0.0, "share of a counted embedding that tells which lines and sentence pairs its token is "
        "in, and not its neighbours", least=0, most=1, fixed=True,
        default_help="0.5 for masked, also beside translation; 0.3 for a translator; else {}")
    link_weight: float = option(
        0.0, "how much of its translations' embeddings is added to a counted one", least=0,
        most=10, fixed=True, default_help="1 for a translator, also beside masked, else {}")

    architecture: str = option(
        "llama", "transformer block; only llama has the fast kernels and the tuned initialization",
        group="Model", choices=("llama", "gpt2", "bert", "xlm", "distilbert", "modernbert"),
        fixed=True)
    weight_init: str = option(
        "tuned", "tuned starts attention at the neighbouring tokens; standard is plain random "
        "weights", choices=("tuned", "standard"), fixed=True)
    embed_dim: int = option(
        256, "model width (embedding size)", least=2, most=1e9, fixed=True, default_help=_FITTED)
    hidden_dim: int = option(
        1024, "feed-forward size; SwiGLU is two thirds as wide, at the same cost", least=2,
        most=1e9, fixed=True, default_help="four times --embed-dim")
    layers: int = option(
        4, "number of transformer blocks; with --init, how many of its lowest to keep", least=1,
        most=1e4, fixed=True, default_help=_FITTED)
    heads: int = option(
        8, "number of attention heads", least=1, fixed=True,
        default_help="--embed-dim / 32, or / 64 above a width of 256")
    tied_embed: bool = option(True, "tie the input and output embeddings", fixed=True)
    lang_embed: bool = option(
        False, "add XLM's language embeddings, and restart positions at a pair's second sentence",
        fixed=True)
    bidirectional: bool | None = option(
        None, "bidirectional attention: masked tasks always have it, and causal ones refuse it")
    dropout: float = option(
        0.1, "dropout on embeddings and sub-layer outputs", least=0, below=1, inherited=True,
        default_help=_FITTED)
    expected_passes: float = option(
        0.0, "the passes that a fitted --dropout, --subword-dropout or --substitution-share is "
        "meant for; a run that is too slow to make them uses less, and skips a fitted R-Drop. 0 is "
        "off", "N", least=0, default_help="fitted with --max-minutes")
    paced: tuple[str, ...] = option(
        (), "set by xlm: the rates that follow --expected-passes", "NAME", derived=True)
    attention_dropout: float = option(
        0.0, "dropout on attention weights; slow on a CPU", least=0, below=1, inherited=True)
    activation_dropout: float = option(
        0.0, "dropout inside the feed-forward layer", least=0, below=1, inherited=True)

    mask_rate: float = option(
        0.4, "share of tokens to mask in training; validation always uses 0.15",
        group="Masked and translation tasks", above=0, below=1)
    mask_alpha: float = option(
        0.0, "mask tokens by count^-alpha in training: above 0 favours rare ones", least=0, most=1)
    spread_masks: bool = option(
        False, "keep masks apart, at the same --mask-rate, to learn sooner; not in TLM or with "
        "--mask-alpha", default_help="on for masked, up to three passes over the text")
    translate_share: float = option(
        0.75, "share of the translation task's batches that translate: 0 is pure TLM, 1 is plain "
        "supervised translation", least=0, most=1, fixed=True,
        default_help="0.9, or {} in a mixture with other objectives")
    reverse_share: float = option(
        0.5, "share of a pair's translation batches that go from its second language to its "
        "first", above=0, below=1, fixed=True,
        default_help="0.3, or {} in a mixture with other objectives, on a multi-way corpus, or if "
        "only the alphabet orders the languages")
    directions: tuple[str, ...] = option(
        (), "translate only in these directions, as in en-de (default: all)", "FROM-TO", fixed=True)
    lexicon: bool = option(
        True, "count the pairs' words and their translations, store them in the checkpoints, and "
        "translate with them beside the network; with no pairs, count the model's own at the end",
        fixed=True)
    substitution_share: float = option(
        0.0, "share of the training pairs in which some aligned words are replaced by others, on "
        "both sides", least=0, most=1, default_help=_FITTED)
    synthetic: tuple[str, ...] = option(
        (), "pairs whose first side a machine wrote: en,yo=bt.tsv trains only en-yo, with a tag on "
        "the source, and is never validated on", "DATA")
    synthetic_share: float = option(
        0.7, "the largest share of updates for --synthetic and backtranslation; the other data is "
        "repeated to fill the rest", above=0, most=1, fixed=True, default_help=_FITTED)
    finetune_share: float = option(
        0.0, "share of the budget to end on the real pairs alone, without --synthetic and "
        "backtranslation", least=0, below=1, fixed=True, default_help=_FITTED)
    target_position: int = option(
        0, "position at which every translation begins, so that attention soon finds the source's "
        "diagonal; 0 is right after its source", "N", least=0, most=1e5, fixed=True, inherited=True,
        default_help="512, or more for long pairs, in a llama translator that is not from Hugging "
        "Face, else {}")
    longest_ratio: float | None = option(
        None, "set by xlm: how many times its source's tokens a translation may have, if the "
        "training pairs need more than three", "R", above=0, fixed=True, derived=True)
    contrastive: float | None = option(
        None, "weight of a contrastive loss between translations' sentence embeddings "
        f"(default: {DEFAULT_CONTRASTIVE:g}, but 0 with --translate-share 0 or 1)", "W", least=0)
    label_smoothing: float = option(
        0.1, "label smoothing for translating; reported losses are unsmoothed", least=0, below=1)
    rdrop_weight: float = option(
        0.0, "R-Drop: translate each pair twice, under different --dropout, and make the two "
        "predictions agree; a pass takes about 1.7 times as long", "W", least=0, most=100,
        default_help="fitted with --max-minutes, else {}")

    batch_size: int | None = option(
        None, "sequences per update, instead of --batch-tokens (default: classify 16, tag 8)",
        group="Optimization", least=1, fixed=True)
    batch_tokens: int | None = option(
        None, "tokens per update, padding included", least=1, fixed=True,
        default_help=_FITTED.format(DEFAULT_BATCH_TOKENS))
    micro_batch_size: int | None = option(
        None, "sequences per forward pass: gradient accumulation, to save memory", least=1,
        most=1e18)
    optimizer: str = option(
        "muon", "optimizer; muon is Muon for the blocks' matrices and AdamW for the rest",
        choices=tuple(DEFAULT_RATES), fixed=True)
    lr: float | None = option(
        None, "peak learning rate (default: "
        + ", ".join(f"{name} {rate}" for name, rate in DEFAULT_RATES.items())
        + "; those of adam and adamw shrink for models wider than 256)", above=0, most=1e30)
    min_lr: float = option(0.0, "lowest learning rate of the decay", least=0)
    schedule: str = option(
        "linear", "learning-rate schedule; linear is constant, then decays over the last 70% of "
        "the budget; plateau halves the rate when validation does not improve",
        choices=("linear", "cosine", "inverse-sqrt", "constant", "plateau"))
    warmup: float = option(
        0.05, "learning-rate warm-up: a share of the budget if below 1, else updates", least=0)
    weight_decay: float = option(
        0.01, "weight decay on the blocks' matrices, with muon and adamw", least=0,
        default_help="fitted to the data for muon, else {}")
    clip: float = option(1.0, "gradient clipping: the largest norm; 0 is none", least=0)

    max_update: int | None = option(
        None, "updates to train, resumes included; 0 is no limit",
        group="Stopping and validation", least=0)
    stop_after: int | None = option(
        None, "pause after this update, without changing the schedule", least=1, once=True)
    patience: int = option(
        0, "early stopping: validations without a better score; 0 is never", least=0)
    best_metric: str = option(
        "valid/loss", "the validation score that chooses checkpoint_best.pt, such as "
        "valid/retrieval/en-de/accuracy@4; chrf, f1 or accuracy alone is the mean over the "
        "languages", "NAME", fixed=True,
        default_help="chrf for a translator, macro_f1 for a classifier, f1 or accuracy for a "
        "tagger, else {}")
    calibrate: bool = option(
        False, "at the end, fit a translator's lexicon weight, output length and other decoding "
        "settings to the validation references, and store them in checkpoint_best.pt",
        default_help="on for a translator")
    valid_share: float = option(
        0.1, "leave out some epochs' validations, to keep them within about this share of the "
        "work; 1 leaves out none", above=0, most=1,
        default_help="{}; 1 for classify, tag, prompted and table, with --patience, and with the "
        "plateau schedule")
    valid_updates: int = option(
        0, "also validate every N updates; 0 is only after each epoch", least=0)
    valid_pairs: int = option(
        200, "validate retrieval and the TLM gain on up to N sentence pairs for each language "
        "pair; 0 is not at all", least=0)
    decoded_rows: int = option(
        200, "decode N validation rows for a --best-metric that is a mean, such as chrf, and twice "
        "as many for --calibrate", "N", least=1, fixed=True,
        default_help="{}, or up to 1,000 for a translator's long run")

    extend_vocab: int = option(
        0, "with --init, learn up to N more tokens from --train", group="Fine-tuning", least=0,
        fixed=True,
        default_help="{}; 300 for tag with --trim-vocab, if words average over two tokens")
    strip_accents: bool = option(
        False, "with --init of a published model, read text without its diacritics", fixed=True)
    trim_vocab: bool = option(
        False, "with --init, drop the tokens that --train does not need", fixed=True)
    trim_keep: str = option(
        "alphabet", "what --trim-vocab keeps: all the tokens that the alphabet of --train spells, "
        "so that unseen words keep theirs, or only those that it uses",
        choices=("used", "alphabet"), fixed=True)
    freeze: tuple[str, ...] = option(
        (), "freeze the embeddings, the lowest N layers, or both, as in --freeze embeddings 6",
        "embeddings|N", fixed=True, numbered=True)
    adapter: tuple[str, ...] = option(
        (), "freeze the model, and train a bottleneck adapter after each block, of width "
        f"{DEFAULT_ADAPTER_WIDTH} unless given, with adamw at {ADAPTER_RATES['adamw']:g}, or for a "
        f"template with muon at {ADAPTER_RATES['muon']:g}. Of "
        "several, each serves the template or the task of its name", "NAME[:WIDTH]", fixed=True)
    train_base: bool = option(False, "with --adapter, train the base model too", fixed=True)
    teacher: str | None = option(
        None, "distillation, for prompted and translation: train on the targets that this model "
        "writes; validation keeps the given ones", "CKPT")

    save_epoch: int = option(
        10, "also keep checkpoint_N.pt every N epochs; 0 is never", group="Saving and logging",
        least=0)
    save_minutes: float = option(
        10.0, "also write checkpoint_last.pt this often within an epoch; 0 is never", least=0)
    keep_last: int = option(0, "keep only the newest N checkpoint_N.pt files; 0 is all", least=0)
    overwrite: bool = option(
        False, "delete an earlier run in --savedir instead of moving it to a dated subfolder",
        once=True)
    show_samples: int = option(
        3, "sample outputs to print at each validation; with 0, the run folder holds no text for "
        "xlm report", least=0, most=1e18)
    show_updates: int = option(0, "also print samples every N updates; 0 is never", least=0)
    tensorboard: bool = option(False, "also log the scores to SAVEDIR/tensorboard")
    verbose: bool = option(False, "also print the model and the optimizer", once=True)

    gpu: bool = option(False, "require a GPU", group="Hardware", once=True)
    precision: str = option(
        "auto", "mixed-precision type; auto is bfloat16 on a CPU or CUDA GPU that has it, float16 "
        "on an older GPU, and else float32; auto-gpu keeps every CPU to float32",
        choices=("auto", "auto-gpu", "float32", "bfloat16", "float16"))
    compile: bool = option(
        False, "torch.compile the blocks for training: a slower start, and faster on a GPU")
    shard: bool = option(
        False, "under torchrun, shard the weights, gradients and optimizer state (FSDP), for a "
        "model that one device cannot train")
    threads: int | None = option(None, "CPU threads (default: torch's choice)", least=1, most=1e4)
    checkpoint_activations: bool = option(
        False, "activation checkpointing: the same result in less memory and more time")
    # fmt: on

    # A task's options class may override these three.

    @classmethod
    def implied_task(cls, values: Mapping[str, Any]) -> str | None:
        """Return the task that these values imply when --task is not given, if any."""
        return None

    @classmethod
    def inherited_from(cls, init: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options that a new run inherits from its --init checkpoint."""
        return {name: value for name, value in init.items() if cls.declared()[name].inherited}

    @classmethod
    def refuse_unused(cls, flags: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        """Raise if a task's options are set in a run without it. `values` include the preset."""

    # Checks of options against each other

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_model()
        self._check_data()
        self._check_optimization()
        self._check_fine_tuning()
        self._check_adapters()

    def _check_model(self) -> None:
        # Rotary positions turn a head's dimensions in pairs.
        if self.embed_dim % (2 * self.heads):
            raise OptionError(
                f"--embed-dim {self.embed_dim} does not split into {self.heads} heads of even "
                f"width. Use a multiple of {2 * self.heads}, or change --heads."
            )
        if self.target_position and self.architecture != "llama":
            raise OptionError("--target-position needs the rotary positions of a llama model.")
        if self.count_init and not self.allows_count_init:
            raise OptionError(
                "--count-init is for a new llama model with --weight-init tuned. Leave it out."
            )

    def _check_data(self) -> None:
        for side in ("src", "tgt"):
            if getattr(self, f"{side}_minlen") > getattr(self, f"{side}_maxlen"):
                raise OptionError(f"--{side}-minlen is above --{side}-maxlen: no pair would fit.")
        for name in ("min_freq", "embed_path"):
            if getattr(self, name) and self.tokenizer in ("bpe", "unigram", "char"):
                raise OptionError(
                    f"{flag(name)} is for word vocabularies. Leave it out, or use --tokenizer word."
                )
        if self.lines == "document" and self.tokenizer_name == "word":
            raise OptionError(
                "--lines document keeps spacing, which a word vocabulary drops. "
                "Use --tokenizer bpe or char."
            )
        if len(set(self.labels)) < len(self.labels):
            raise OptionError("--labels names a label twice.")
        check_encoding(self.encoding)

    def _check_optimization(self) -> None:
        if self.batch_size and self.batch_tokens:
            raise OptionError("give --batch-size or --batch-tokens, not both.")
        if self.min_lr > self.peak_lr:
            raise OptionError(f"--min-lr {self.min_lr:g} is above the rate, --lr {self.peak_lr:g}.")

    def _check_fine_tuning(self) -> None:
        counts = [part for part in self.freeze if part != "embeddings"]
        if len(counts) > 1 or not all(part.isdecimal() for part in counts):
            raise OptionError(
                f"--freeze takes 'embeddings', a number of layers, or both, not {' '.join(counts)}."
            )
        if self.frozen_layers > self.layers:
            raise OptionError(f"--freeze {self.frozen_layers}: the model has {self.layers} layers.")
        if self.init:
            return
        needs_init = list(VOCABULARY_CHANGES)
        # Word vectors are trained embeddings, so a new model may freeze those.
        if self.frozen_layers or not self.embed_path:
            needs_init.append("freeze")
        for name in needs_init:
            if getattr(self, name):
                raise OptionError(f"{flag(name)} is for a trained model. Name one with --init.")

    def _check_adapters(self) -> None:
        for adapter in self.adapter:
            if not re.fullmatch(r"[A-Za-z][\w-]*(:[1-9]\d{0,4})?", adapter, re.ASCII):
                raise OptionError(
                    f"--adapter takes a name and perhaps a width, as in chat:64, not {adapter!r}."
                )
        if len(self.adapters) < len(self.adapter):
            raise OptionError("--adapter names one twice.")
        if self.train_base and not self.adapter:
            raise OptionError("--train-base is for --adapter. Without one, all is trained anyway.")
        if not self.freezes_base:
            return
        if not self.init:
            raise OptionError("--adapter is for a trained model. Name one with --init.")
        for name in (*VOCABULARY_CHANGES, "freeze"):
            if getattr(self, name):
                raise OptionError(
                    f"{flag(name)} is for training the model's own weights, which --adapter "
                    "freezes. Leave it out, or add --train-base."
                )

    # Values that follow from the options

    @property
    def adapters(self) -> dict[str, int]:
        """The bottleneck width of each adapter, by name."""
        widths = {}
        for adapter in self.adapter:
            name, _, width = adapter.replace("-", "_").partition(":")
            widths[name] = int(width) if width else DEFAULT_ADAPTER_WIDTH
        return widths

    @property
    def freezes_base(self) -> bool:
        return bool(self.adapter) and not self.train_base

    @property
    def frozen_layers(self) -> int:
        return sum(int(part) for part in self.freeze if part != "embeddings")

    @property
    def allows_count_init(self) -> bool:
        """Counted embeddings build on the direction that tuned initial embeddings share."""
        return not self.init and self.architecture == "llama" and self.weight_init == "tuned"

    @property
    def best_score_name(self) -> str:
        return score_name(self.best_metric)

    @property
    def default_contrastive(self) -> float:
        """Pure TLM and plain supervised translation stay as they were published."""
        return DEFAULT_CONTRASTIVE if 0 < self.translate_share < 1 else 0.0

    @property
    def contrastive_weight(self) -> float:
        return self.default_contrastive if self.contrastive is None else self.contrastive

    @property
    def default_tokenizer(self) -> str:
        return "word" if self.min_freq or self.embed_path else "bpe"

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer or self.default_tokenizer

    @property
    def keeps_case(self) -> bool:
        """Capitals mark names, so a tagger's words lose them only with --tokenizer word."""
        return self.tokenizer is None and "tag" in self.task.split("+")

    @property
    def default_lr(self) -> float:
        return default_rate(self.optimizer, self.embed_dim)

    @property
    def peak_lr(self) -> float:
        return self.lr or self.default_lr

    @property
    def tokens_per_update(self) -> int:
        if self.batch_size:
            return self.batch_size * self.bptt_len
        return self.batch_tokens or DEFAULT_BATCH_TOKENS

    def implied_values(self) -> dict[str, Any]:
        """Return what the options that follow from others mean when they are unset."""
        implied: dict[str, Any] = {"contrastive": self.default_contrastive}
        # With --init, the vocabulary and the default rate depend on the model.
        if not self.init:
            implied["lr"] = self.default_lr
            # For a tagger, naming the word vocabulary changes it: see `keeps_case`.
            if not ("tag" in self.task.split("+") and self.default_tokenizer == "word"):
                implied["tokenizer"] = self.default_tokenizer
        return implied


def options_class(custom_options: Iterable[type[TrainOptions]] = ()) -> type[TrainOptions]:
    """Return one class with the core's options, every built-in task's, and `custom_options`."""
    classes = [*registry.task_options(), *custom_options]
    # A class may not follow its subclass among the bases, so only the most derived ones are
    # listed. They are reversed, since the fields of the last base come first.
    bases: list[type] = []
    for candidate in reversed(classes):
        has_subclass = any(c is not candidate and issubclass(c, candidate) for c in classes)
        if not has_subclass and candidate not in bases:
            bases.append(candidate)
    return _combined_class(tuple(bases))


@functools.cache
def _combined_class(bases: tuple[type, ...]) -> type[TrainOptions]:
    def reduce(options: TrainOptions) -> tuple[Any, ...]:
        """The class has no importable name, so a pickle describes it by its bases."""
        return _unpickle_options, (bases, vars(options))

    return type("TrainOptions", bases, {"__reduce__": reduce})


def _unpickle_options(bases: tuple[type, ...], values: Mapping[str, Any]) -> TrainOptions:
    return _combined_class(bases)(**values)


def default_rate(optimizer: str, width: int) -> float:
    rate = DEFAULT_RATES[optimizer]
    if optimizer in ("adam", "adamw"):
        rate *= min(1, _ADAM_REFERENCE_WIDTH / width)
    return rate


def score_name(best_metric: str) -> str:
    """Return the full name of a --best-metric: `chrf` is `valid/chrf`."""
    return "valid/" + best_metric.removeprefix("valid/")


def refuse_unnamed_code(task: str, origin: str) -> None:
    """Raise if a file names a custom task: only the user's --task may import a module."""
    if ":" in task:
        raise OptionError(
            f"{origin} names the task {task}, and code is never imported on a file's word. "
            f"If you trust that module, add --task {task}."
        )


def check_encoding(name: str | None) -> None:
    try:
        "a".encode(name or "utf-8")
    except LookupError:
        raise OptionError(
            f"--encoding {name} is not a known encoding. Try a name such as cp1252 or shift_jis."
        ) from None
