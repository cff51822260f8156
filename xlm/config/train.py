"""The options of `xlm train`. The defaults are the `small` preset."""

import re
from dataclasses import dataclass

from xlm.config.fields import Options, flag, option
from xlm.errors import OptionError

DEFAULT_EPOCHS = 10
DEFAULT_BATCH_TOKENS = 2048
DEFAULT_CONTRASTIVE = 2.0
BUDGETS = ("max_epoch", "max_update", "max_minutes")
TOKENIZER_KINDS = ("bpe", "unigram", "word", "char")
DEFAULT_RATES = {"muon": 0.01, "adamw": 0.002, "adam": 0.002, "sgd": 0.2, "adagrad": 0.01}
# For a model that comes from Hugging Face, which has much to forget.
FINE_TUNING_RATES = {"muon": 2e-4, "adamw": 5e-5, "adam": 5e-5, "sgd": 2e-3, "adagrad": 5e-4}
ADAPTER_RATES = {"muon": 3e-3, "adamw": 1e-3, "adam": 1e-3, "sgd": 0.02, "adagrad": 5e-3}
DEFAULT_ADAPTER_WIDTH = 64
_LONGEST_CELL = 20

RUN, DATA, VOCABULARY, MODEL, OBJECTIVE = "Run", "Data", "Vocabulary", "Model", "Objective"
OPTIMISING, STOPPING, SAVING, MACHINE = "Optimising", "Stopping", "Saving", "Machine"
FINE_TUNING, OUTPUT = "Fine-tuning", "Output"


@dataclass(frozen=True, kw_only=True)
class TrainOptions(Options):
    # fmt: off
    task: str = option(
        "causal", RUN, "causal, masked, translation, classify, prompted, table or "
        "my_module:MyTask; join with + to mix", "TASK", fixed=True)
    preset: str | None = option(
        None, RUN, "tiny, small, base, large, xlm-paper, multi30k or a TOML file of options "
        "or stages; flags override it (default: small, or tiny on the built-in sample)",
        "NAME|FILE")
    re_training: str | None = option(
        None, RUN, "resume from a checkpoint, from a run folder's last one, or with 'auto' from "
        "--savedir if it holds a run", "CKPT", once=True)
    seed: int = option(
        1, RUN, "decides first weights, order, masks and dropout", least=0, fixed=True)

    train: tuple[str, ...] = option(
        (), DATA, "text (corpus.txt, en=wiki.txt) or pairs (en,de=pairs.tsv, train.en train.de) "
        "(default: the built-in synthetic sample)", "DATA")
    valid: tuple[str, ...] = option(
        (), DATA, "validation data (default: a small slice held out of --train)", "DATA")
    lines: str = option(
        "sentences", DATA, "sentences: trimmed lines in one stream; document: keep newlines and "
        "spacing; records: train each line alone",
        choices=("sentences", "document", "records"), fixed=True)
    columns: tuple[str, ...] = option(
        (), DATA, "columns of a table to read, by name or by number from 1; for classify, the "
        "label comes last", "COLUMN")
    encoding: str | None = option(
        None, DATA, "encoding of files that are not UTF-8 or UTF-16 (default: detected)", "NAME")
    cache_dir: str | None = option(
        None, DATA, "where tokenized corpora are kept (default: $XLM_CACHE, else ~/.cache/xlm)",
        "DIR")
    lang_alpha: float = option(
        0.7, DATA, "languages are sampled by share^alpha: 1 is as they come, 0 is evenly",
        least=0, most=1, fixed=True)
    bptt_len: int = option(
        128, DATA, "window length of streams, and the model's context", least=2, fixed=True)
    src_minlen: int = option(
        1, DATA, "drop pairs with fewer tokens on the first side", least=1, fixed=True)
    src_maxlen: int = option(
        128, DATA, "drop pairs with more tokens on the first side", least=1, fixed=True)
    tgt_minlen: int = option(
        1, DATA, "drop pairs with fewer tokens on the second side", least=1, fixed=True)
    tgt_maxlen: int = option(
        128, DATA, "drop pairs with more tokens on the second side", least=1, fixed=True)

    tokenizer: str | None = option(
        None, VOCABULARY, "bpe, unigram, word, char, or the path of a sentencepiece model, "
        "text.field, checkpoint or Hugging Face model (default: bpe)", "KIND|FILE", fixed=True)
    vocab_size: int = option(
        8000, VOCABULARY, "upper bound on the types of a new vocabulary; 0 is no bound, the "
        "default for words", least=0, fixed=True)
    min_freq: int | None = option(
        None, VOCABULARY, "keep words seen this often; implies --tokenizer word (default: 1)",
        least=1, fixed=True)
    embed_path: str | None = option(
        None, VOCABULARY, "start embeddings from GloVe, word2vec or fastText text vectors; "
        "implies --tokenizer word", "VECTORS", fixed=True)

    architecture: str = option(
        "llama", MODEL, "the kind of block; only llama has the fast paths and first weights",
        choices=("llama", "gpt2", "bert", "xlm"), fixed=True)
    embed_dim: int = option(256, MODEL, "width of the model", least=2, fixed=True)
    hidden_dim: int = option(
        1024, MODEL, "feed-forward size; the gated layer is two thirds as wide, at the same cost",
        least=2, fixed=True)
    layers: int = option(4, MODEL, "number of blocks", least=1, fixed=True)
    heads: int = option(8, MODEL, "attention heads", least=1, fixed=True)
    tied_embed: bool = option(True, MODEL, "share input and output embeddings", fixed=True)
    lang_embed: bool = option(
        False, MODEL, "add XLM's language embeddings, and restart positions at a pair's second "
        "sentence", fixed=True)
    bidirectional: bool | None = option(
        None, MODEL, "masked tasks always are; an error with causal")
    dropout: float = option(
        0.1, MODEL, "on embeddings and on each sub-layer's output", least=0, below=1)
    attention_dropout: float = option(
        0.0, MODEL, "on attention weights; slow on a CPU", least=0, below=1)
    activation_dropout: float = option(
        0.0, MODEL, "inside the feed-forward layer", least=0, below=1)

    mask_rate: float = option(
        0.4, OBJECTIVE, "share of tokens to predict in training; validation always uses 0.15",
        above=0, below=1)
    mask_alpha: float = option(
        0.0, OBJECTIVE, "tokens are masked by count^-alpha in training: above 0 favours rare ones",
        least=0, most=1)
    translate_share: float = option(
        0.75, OBJECTIVE, "share of translation batches spent translating: 0 is pure TLM, 1 is "
        "plain supervised translation", least=0, most=1, fixed=True)
    directions: tuple[str, ...] = option(
        (), OBJECTIVE, "translate only in these directions, as in en-de (default: all)",
        "FROM-TO", fixed=True)
    contrastive: float | None = option(
        None, OBJECTIVE, "weight of a term that makes a sentence's vector find its translation's "
        f"(default: {DEFAULT_CONTRASTIVE:g}, but 0 with --translate-share 0 or 1)", "W", least=0)
    labels: tuple[str, ...] = option(
        (), OBJECTIVE, "a classifier's labels, in order (default: those of --train, sorted)",
        "LABEL", fixed=True)
    paired: bool | None = option(
        None, OBJECTIVE, "whether a classifier reads two texts (default: as in --train)",
        fixed=True)
    label_smoothing: float = option(
        0.1, OBJECTIVE, "for translating; reported losses are never smoothed", least=0, below=1)
    table_rows: int = option(
        1, OBJECTIVE, "rows of a table that are read: 1 is a synthetic row, and more attend to "
        "each other", "K", least=1, fixed=True)
    table_layers: int = option(
        3, OBJECTIVE, "blocks that attend across rows, with --table-rows above 1", least=1,
        fixed=True)
    table_cell_len: int | None = option(
        None, OBJECTIVE, "tokens that are read of a column's name and of a value (default: a tenth "
        f"of --bptt-len, up to {_LONGEST_CELL})", least=1, fixed=True)
    table_name_len: int | None = option(
        None, OBJECTIVE, "masks that hide a column's name, and so the most tokens of a suggested "
        "one (default: enough for 95% of the names in --train)", least=1, fixed=True)

    init: str | None = option(
        None, FINE_TUNING, "start a new run from the weights and vocabulary of a checkpoint, or "
        "of a Hugging Face folder or name. The latter trains by default on its own task, with "
        f"adamw at {FINE_TUNING_RATES['adamw']:g} and 15% masking", "CKPT", fixed=True)
    extend_vocab: int = option(
        0, FINE_TUNING, "with --init, learn up to N more tokens from --train", least=0, fixed=True)
    trim_vocab: bool = option(
        False, FINE_TUNING, "with --init, drop the tokens that --train does not use", fixed=True)
    freeze: tuple[str, ...] = option(
        (), FINE_TUNING, "do not train the embeddings, the lowest N layers, or both, as in "
        "--freeze embeddings 6", "embeddings|N", fixed=True)
    template: tuple[str, ...] = option(
        (), FINE_TUNING, "how records become prompts and targets: dialogue, qa, translation, "
        "summary, data-to-text, sparql, sparql-knowledge, sparql-masked or a TOML file. Of "
        "several, each reads the data of its name. Implies --task prompted", "NAME|FILE",
        fixed=True)
    template_text: tuple[str, ...] = option(
        (), FINE_TUNING, "the templates' content, which a run stores so that it needs no file",
        "JSON", fixed=True)
    adapter: tuple[str, ...] = option(
        (), FINE_TUNING, "freeze the model, and train a small layer after each block, of width "
        f"{DEFAULT_ADAPTER_WIDTH} unless given, with adamw at {ADAPTER_RATES['adamw']:g}. Of "
        "several, each serves the template or the task of its name", "NAME[:WIDTH]", fixed=True)
    train_base: bool = option(
        False, FINE_TUNING, "with --adapter, train the model's own weights too", fixed=True)
    teacher: str | None = option(
        None, FINE_TUNING, "for prompted and translation, train on the targets that this model "
        "writes; validation keeps the given ones", "CKPT")

    batch_size: int | None = option(
        None, OPTIMISING, "sequences per update, instead of --batch-tokens (default: 16 for "
        "classify)", least=1, fixed=True)
    batch_tokens: int | None = option(
        None, OPTIMISING, f"tokens per update, padding included (default: {DEFAULT_BATCH_TOKENS})",
        least=1, fixed=True)
    micro_batch_size: int | None = option(
        None, OPTIMISING, "sequences per forward pass: splits an update to save memory", least=1)
    optimizer: str = option(
        "muon", OPTIMISING, "muon is Muon for the blocks and AdamW for the rest",
        choices=tuple(DEFAULT_RATES), fixed=True)
    lr: float | None = option(
        None, OPTIMISING, "peak learning rate (default: "
        + ", ".join(f"{name} {rate}" for name, rate in DEFAULT_RATES.items())
        + "; those of adam and adamw shrink for models wider than 256)", above=0)
    min_lr: float = option(0.0, OPTIMISING, "the rate decays no lower than this", least=0)
    schedule: str = option(
        "linear", OPTIMISING, "linear holds the rate, then decays over the last 70% of the budget; "
        "plateau halves it when validation does not improve",
        choices=("linear", "cosine", "inverse-sqrt", "constant", "plateau"))
    warmup: float = option(
        0.05, OPTIMISING, "a share of the budget if below 1, else a number of updates", least=0)
    weight_decay: float = option(
        0.01, OPTIMISING, "on the blocks' matrices, with muon and adamw", least=0)
    clip: float = option(1.0, OPTIMISING, "largest gradient norm; 0 is no clipping", least=0)

    max_epoch: int | None = option(
        None, STOPPING, "epochs over the whole run, resumes included; 0 is no limit "
        f"(default: {DEFAULT_EPOCHS} if no other budget is given)", least=0)
    max_update: int | None = option(
        None, STOPPING, "updates over the whole run; 0 is no limit", least=0)
    max_minutes: float | None = option(
        None, STOPPING, "training time over the whole run, without start-up, validation and "
        "saving; 0 is no limit", least=0)
    stop_after: int | None = option(
        None, STOPPING, "pause after this update, leaving the schedule alone", least=1, once=True)
    patience: int = option(
        0, STOPPING, "stop after this many validations without a better score; 0 is never",
        least=0)
    best_metric: str = option(
        "valid/loss", STOPPING, "the validation score that chooses checkpoint_best.pt, such as "
        "valid/retrieval/en-de/accuracy@4; naming a bleu or chrf has it computed", "NAME",
        fixed=True)
    valid_updates: int = option(
        0, STOPPING, "also validate every N updates; 0 is only after each epoch", least=0)
    valid_pairs: int = option(
        1000, STOPPING, "validate retrieval and the TLM gain on up to N pairs of each two "
        "languages; 0 is not at all", least=0)

    savedir: str = option("./checkpoints", SAVING, "the run folder", "DIR", once=True)
    save_epoch: int = option(
        10, SAVING, "also keep checkpoint_N.pt every N epochs; 0 is never", least=0)
    save_minutes: float = option(
        10.0, SAVING, "also write checkpoint_last.pt this often within an epoch; 0 is never",
        least=0)
    keep_last: int = option(
        0, SAVING, "keep only the newest N checkpoint_N.pt files; 0 keeps all", least=0)
    overwrite: bool = option(
        False, SAVING, "drop an earlier run in --savedir instead of moving it to a dated subfolder",
        once=True)

    device: str = option(
        "auto", MACHINE, "auto (a CUDA GPU if there is one), cpu, cuda, cuda:N or mps", "DEVICE",
        once=True)
    gpu: bool = option(False, MACHINE, "require a GPU", once=True)
    precision: str = option(
        "auto", MACHINE, "of matrix products; auto is bfloat16 on a CUDA GPU that has it, float16 "
        "on an older one, and float32 elsewhere",
        choices=("auto", "float32", "bfloat16", "float16"))
    compile: bool = option(
        False, MACHINE, "compile the blocks for training: a slower start, and faster on a GPU")
    shard: bool = option(
        False, MACHINE, "under torchrun, split the weights, gradients and moments among the "
        "processes, for a model that one device cannot train")
    threads: int | None = option(None, MACHINE, "CPU threads (default: torch's choice)", least=1)
    checkpoint_activations: bool = option(
        False, MACHINE, "compute each block again for its gradient: the same result in less memory "
        "and more time")

    show_samples: int = option(
        3, OUTPUT, "answers to validation texts to print at each validation; with 0, the run "
        "folder holds no text for xlm report", least=0)
    show_updates: int = option(
        0, OUTPUT, "also print those every N updates; 0 is never", least=0)
    tensorboard: bool = option(False, OUTPUT, "also log the scores to SAVEDIR/tensorboard")
    verbose: bool = option(False, OUTPUT, "also print the model and the optimiser", once=True)
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.embed_dim % (2 * self.heads):
            raise OptionError(
                f"--embed-dim {self.embed_dim} does not split into {self.heads} heads of even "
                f"width. Use a multiple of {2 * self.heads}, or change --heads."
            )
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
        if (self.table_name_len or 0) > self.longest_cell:
            raise OptionError("--table-name-len is above --table-cell-len, at which names are cut.")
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
        for name in ("extend_vocab", "trim_vocab", *(() if freezes_vectors else ["freeze"])):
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
        for name in ("extend_vocab", "trim_vocab", "freeze"):
            if self.freezes_base and getattr(self, name):
                raise OptionError(
                    f"{flag(name)} is for training the model's own weights, which --adapter "
                    "freezes. Leave it out, or add --train-base."
                )

    @property
    def adapters(self) -> dict[str, int]:
        """Their widths, by name."""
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
    def longest_cell(self) -> int:
        usual = max(1, min(self.bptt_len // 10, _LONGEST_CELL))
        return self.table_cell_len or max(usual, self.table_name_len or 0)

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
