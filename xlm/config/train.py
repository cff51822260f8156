"""The options of `xlm train`. The defaults are `small`'s, and `auto` replaces some of them."""

import re
from collections.abc import Mapping
from typing import Any

from xlm.config.fields import Options, flag, option
from xlm.errors import OptionError
from xlm.registry import TASKS

DEFAULT_EPOCHS = 10
DEFAULT_BATCH_TOKENS = 2048
DEFAULT_CONTRASTIVE = 2.0
BUDGETS = ("max_epoch", "max_update", "max_minutes")
TOKENIZER_KINDS = ("bpe", "unigram", "word", "char")
DEFAULT_RATES = {"muon": 0.01, "adamw": 0.002, "adam": 0.002, "sgd": 0.2, "adagrad": 0.01}
# Lower rates for a pretrained Hugging Face model, to limit catastrophic forgetting.
FINE_TUNING_RATES = {"muon": 2e-4, "adamw": 5e-5, "adam": 5e-5, "sgd": 2e-3, "adagrad": 5e-4}
ADAPTER_RATES = {"muon": 3e-3, "adamw": 1e-3, "adam": 1e-3, "sgd": 0.02, "adagrad": 5e-3}
DEFAULT_ADAPTER_WIDTH = 64
VOCABULARY_CHANGES = ("extend_vocab", "trim_vocab", "strip_accents")
COLUMNS_HELP = "columns of a table to read, by name or by number from 1; a label comes last"
ENCODING_HELP = "text encoding of the files that are not UTF-8 (default: detected)"


class TrainOptions(Options):
    """A task with flags of its own subclasses this, as its `Options`."""

    # fmt: off
    task: str = option(
        "causal", f"{', '.join(TASKS)} or my_module:MyTask; join with + to mix", "TASK",
        group="Most runs", fixed=True)
    train: tuple[str, ...] = option(
        (), "training data: text (corpus.txt, en=wiki.txt) or pairs (en,de=pairs.tsv, train.en "
        "train.de) (default: the built-in synthetic sample)", "DATA")
    valid: tuple[str, ...] = option(
        (), "validation data (default: a small slice held out of --train)", "DATA")
    savedir: str = option("./checkpoints", "the run folder", "DIR", once=True)
    preset: str | None = option(
        None, "model size or recipe: auto, tiny, small, base, large, xlm-paper, multi30k, "
        "unsupervised or a TOML file; flags override it (default: auto, which fits the sizes and "
        "the regularisation to the text, the budget and the device; tiny on the built-in sample)",
        "NAME|FILE")
    max_epoch: int | None = option(
        None, "epochs to train, resumes included; 0 is no limit "
        f"(default, if no other budget is given: auto's choice, else {DEFAULT_EPOCHS})", least=0)
    max_minutes: float | None = option(
        None, "minutes to train, without start-up, validation and saving; 0 is no limit", least=0)
    re_training: str | None = option(
        None, "resume from a checkpoint, from a run folder's last one, or with 'auto' from "
        "--savedir if it holds a run", "CKPT", once=True)
    init: str | None = option(
        None, "fine-tune a checkpoint, or a Hugging Face folder or name. The latter defaults to "
        f"its own task, adamw at {FINE_TUNING_RATES['adamw']:g} and 15% masking", "CKPT",
        fixed=True)
    vocab_size: int = option(
        8000, "largest size of a new vocabulary; 0 is no limit, the default for words", least=0,
        most=1e9, fixed=True)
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
    encoding: str | None = option(None, ENCODING_HELP, "NAME")
    cache_dir: str | None = option(
        None, "where tokenized corpora are kept (default: $XLM_CACHE, else ~/.cache/xlm)", "DIR")
    lang_alpha: float = option(
        0.7, "sample languages by share^alpha: 1 is by their size, 0 is uniformly", least=0, most=1,
        fixed=True)
    bptt_len: int = option(
        128, "sequence length (context window), in tokens", least=2, most=1e18, fixed=True,
        inherited=True)
    src_minlen: int = option(1, "drop pairs with fewer source tokens", least=1, fixed=True)
    src_maxlen: int = option(128, "drop pairs with more source tokens", least=1, fixed=True)
    tgt_minlen: int = option(1, "drop pairs with fewer target tokens", least=1, fixed=True)
    tgt_maxlen: int = option(128, "drop pairs with more target tokens", least=1, fixed=True)

    tokenizer: str | None = option(
        None, "bpe, unigram, word, char, or the path of a sentencepiece model, text.field, "
        "checkpoint or Hugging Face model (default: bpe)", "KIND|FILE", group="Vocabulary",
        fixed=True)
    min_freq: int | None = option(
        None, "keep words seen this often; implies --tokenizer word (default: 1)", least=1,
        fixed=True)
    subword_dropout: float = option(
        0.0, "split each training token into smaller ones with this probability, anew at each pass",
        "P", least=0, most=1)
    embed_path: str | None = option(
        None, "initialize embeddings from GloVe, word2vec or fastText text vectors; implies "
        "--tokenizer word", "VECTORS", fixed=True)
    count_init: bool | None = option(
        None, "initialize a new llama model's embeddings from the text's bigram counts (default: "
        "for causal or masked with muon, on one language of up to 4M tokens)", fixed=True)

    architecture: str = option(
        "llama", "transformer block; only llama has the fast kernels and the tuned initialization",
        group="Model", choices=("llama", "gpt2", "bert", "xlm", "distilbert", "modernbert"),
        fixed=True)
    embed_dim: int = option(256, "model width (embedding size)", least=2, most=1e9, fixed=True)
    hidden_dim: int = option(
        1024, "feed-forward size; SwiGLU is two thirds as wide, at the same cost", least=2,
        most=1e9, fixed=True)
    layers: int = option(
        4, "number of transformer blocks; with --init, how many of its lowest to keep", least=1,
        most=1e4, fixed=True)
    heads: int = option(8, "number of attention heads", least=1, fixed=True)
    tied_embed: bool = option(True, "tie the input and output embeddings", fixed=True)
    lang_embed: bool = option(
        False, "add XLM's language embeddings, and restart positions at a pair's second sentence",
        fixed=True)
    bidirectional: bool | None = option(
        None, "bidirectional attention: masked tasks always have it, and causal ones refuse it")
    dropout: float = option(
        0.1, "dropout on embeddings and sub-layer outputs", least=0, below=1, inherited=True)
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
        "--mask-alpha. tiny takes it, as does auto for up to three passes over the text")
    translate_share: float = option(
        0.75, "share of the translation task's batches that translate: 0 is pure TLM, 1 is plain "
        "supervised translation; auto takes 0.9", least=0, most=1, fixed=True)
    reverse_share: float = option(
        0.5, "share of a pair's translation batches that go from its second language to its "
        "first; auto takes 0.3", above=0, below=1, fixed=True)
    directions: tuple[str, ...] = option(
        (), "translate only in these directions, as in en-de (default: all)", "FROM-TO", fixed=True)
    synthetic: tuple[str, ...] = option(
        (), "pairs whose first side a machine wrote: en,yo=bt.tsv trains only en-yo, with a tag on "
        "the source, and is never validated on", "DATA")
    synthetic_share: float = option(
        0.7, "the largest share of updates for --synthetic and backtranslation; the other data is "
        "repeated to fill the rest; auto takes 0.3 to 0.7", above=0, most=1, fixed=True)
    finetune_share: float = option(
        0.0, "share of the budget to end on the real pairs alone, without --synthetic and "
        "backtranslation; auto takes 0 or 0.3", least=0, below=1, fixed=True)
    target_position: int = option(
        0, "position at which every translation begins, so that attention soon finds the source's "
        "diagonal; 0 is right after its source (default: auto's 512, else 0)", "N", least=0,
        most=1e5, fixed=True, inherited=True)
    contrastive: float | None = option(
        None, "weight of a contrastive loss between translations' sentence embeddings "
        f"(default: {DEFAULT_CONTRASTIVE:g}, but 0 with --translate-share 0 or 1)", "W", least=0)
    label_smoothing: float = option(
        0.1, "label smoothing for translating; reported losses are unsmoothed", least=0, below=1)

    batch_size: int | None = option(
        None, "sequences per update, instead of --batch-tokens (default: classify 16, tag 8)",
        group="Optimization", least=1, fixed=True)
    batch_tokens: int | None = option(
        None, f"tokens per update, padding included (default: {DEFAULT_BATCH_TOKENS})", least=1,
        fixed=True)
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
        0.01, "weight decay on the blocks' matrices, with muon and adamw", least=0)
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
        "languages, as translation and tag take it", "NAME", fixed=True)
    calibrate: bool = option(
        False, "at the end, fit a translator's output length, n-gram blocking and off-target "
        "penalty to the validation references, and store them in checkpoint_best.pt; auto does")
    valid_share: float = option(
        1.0, "leave out some epochs' validations, to keep them within about this share of the "
        "work; auto takes 0.1", above=0, most=1)
    valid_updates: int = option(
        0, "also validate every N updates; 0 is only after each epoch", least=0)
    valid_pairs: int = option(
        1000, "validate retrieval and the TLM gain on up to N sentence pairs for each language "
        "pair; 0 is not at all", least=0)

    extend_vocab: int = option(
        0, "with --init, learn up to N more tokens from --train; tag with --trim-vocab takes some "
        "if a word has over two on average", group="Fine-tuning", least=0, fixed=True)
    strip_accents: bool = option(
        False, "with --init of a published model, read text without its diacritics; tag with "
        "--trim-vocab does if they split its words into many more tokens", fixed=True)
    trim_vocab: bool = option(
        False, "with --init, drop the tokens that --train does not need", fixed=True)
    trim_keep: str = option(
        "used", "what --trim-vocab keeps: the tokens that --train uses, or all that its alphabet "
        "spells, which tag takes for the sake of unseen names", choices=("used", "alphabet"),
        fixed=True)
    freeze: tuple[str, ...] = option(
        (), "freeze the embeddings, the lowest N layers, or both, as in --freeze embeddings 6",
        "embeddings|N", fixed=True, numbered=True)
    adapter: tuple[str, ...] = option(
        (), "freeze the model, and train a bottleneck adapter after each block, of width "
        f"{DEFAULT_ADAPTER_WIDTH} unless given, with adamw at {ADAPTER_RATES['adamw']:g}. Of "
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
        "auto", "mixed-precision type; auto is bfloat16 on a CUDA GPU that has it, float16 on an "
        "older one, and float32 elsewhere", choices=("auto", "float32", "bfloat16", "float16"))
    compile: bool = option(
        False, "torch.compile the blocks for training: a slower start, and faster on a GPU")
    shard: bool = option(
        False, "under torchrun, shard the weights, gradients and optimizer state (FSDP), for a "
        "model that one device cannot train")
    threads: int | None = option(None, "CPU threads (default: torch's choice)", least=1, most=1e4)
    checkpoint_activations: bool = option(
        False, "activation checkpointing: the same result in less memory and more time")
    # fmt: on

    @classmethod
    def implied_task(cls, values: Mapping[str, Any]) -> str | None:
        """Return the task that these values imply when --task is not given, if any."""
        return None

    @classmethod
    def inherited_from(cls, init: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options that a new run inherits from its --init checkpoint."""
        return {name: init[name] for name in init if cls.declared()[name].inherited}

    @classmethod
    def refuse_unused(cls, flags: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        """Raise if a task's options are set in a run without it. `values` include the preset."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.embed_dim % (2 * self.heads):
            raise OptionError(
                f"--embed-dim {self.embed_dim} does not split into {self.heads} heads of even "
                f"width. Use a multiple of {2 * self.heads}, or change --heads."
            )
        if self.target_position and self.architecture != "llama":
            raise OptionError("--target-position needs the rotary positions of a llama model.")
        if self.count_init and (self.init or self.architecture != "llama"):
            raise OptionError("--count-init is for a new llama model. Leave it out.")
        if self.batch_size and self.batch_tokens:
            raise OptionError("give --batch-size or --batch-tokens, not both.")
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
        if self.min_lr > self.peak_lr:
            raise OptionError(f"--min-lr {self.min_lr:g} is above the rate, --lr {self.peak_lr:g}.")
        if len(set(self.labels)) < len(self.labels):
            raise OptionError("--labels names a label twice.")
        check_encoding(self.encoding)
        self._check_fine_tuning()
        self._check_adapters()

    def _check_fine_tuning(self) -> None:
        counts = [part for part in self.freeze if part != "embeddings"]
        if len(counts) > 1 or not all(part.isdecimal() for part in counts):
            raise OptionError(
                f"--freeze takes 'embeddings', a number of layers, or both, not {' '.join(counts)}."
            )
        if self.frozen_layers > self.layers:
            raise OptionError(f"--freeze {self.frozen_layers}: the model has {self.layers} layers.")
        freezes_vectors = self.embed_path and not self.frozen_layers
        for name in (*VOCABULARY_CHANGES, *(() if freezes_vectors else ["freeze"])):
            if getattr(self, name) and not self.init:
                raise OptionError(f"{flag(name)} is for a trained model. Name one with --init.")

    def _check_adapters(self) -> None:
        for written in self.adapter:
            if not re.fullmatch(r"[A-Za-z][\w-]*(:[1-9]\d{0,4})?", written, re.ASCII):
                raise OptionError(
                    f"--adapter takes a name and perhaps a width, as in chat:64, not {written!r}."
                )
        if len(self.adapters) < len(self.adapter):
            raise OptionError("--adapter names one twice.")
        if self.train_base and not self.adapter:
            raise OptionError("--train-base is for --adapter. Without one, all is trained anyway.")
        if self.freezes_base and not self.init:
            raise OptionError("--adapter is for a trained model. Name one with --init.")
        for name in (*VOCABULARY_CHANGES, "freeze"):
            if self.freezes_base and getattr(self, name):
                raise OptionError(
                    f"{flag(name)} is for training the model's own weights, which --adapter "
                    "freezes. Leave it out, or add --train-base."
                )

    @property
    def adapters(self) -> dict[str, int]:
        """The bottleneck width of each adapter, by name."""
        split = (written.replace("-", "_").partition(":") for written in self.adapter)
        return {name: int(width or DEFAULT_ADAPTER_WIDTH) for name, _, width in split}

    @property
    def freezes_base(self) -> bool:
        return bool(self.adapter) and not self.train_base

    @property
    def contrastive_weight(self) -> float:
        if self.contrastive is None:
            return DEFAULT_CONTRASTIVE if 0 < self.translate_share < 1 else 0.0
        return self.contrastive

    @property
    def best_score_name(self) -> str:
        return "valid/" + self.best_metric.removeprefix("valid/")

    @property
    def frozen_layers(self) -> int:
        return sum(int(part) for part in self.freeze if part != "embeddings")

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer or ("word" if self.min_freq or self.embed_path else "bpe")

    @property
    def usual_lr(self) -> float:
        rate = DEFAULT_RATES[self.optimizer]
        return rate * min(1, 256 / self.embed_dim) if "adam" in self.optimizer else rate

    @property
    def peak_lr(self) -> float:
        return self.lr or self.usual_lr

    @property
    def tokens_per_update(self) -> int:
        if self.batch_size:
            return self.batch_size * self.bptt_len
        return self.batch_tokens or DEFAULT_BATCH_TOKENS


def check_encoding(name: str | None) -> None:
    try:
        "a".encode(name or "utf-8")
    except LookupError:
        raise OptionError(
            f"--encoding {name} is not a known encoding. Try a name such as cp1252 or shift_jis."
        ) from None
