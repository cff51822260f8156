"""Where special tokens go around a text, and laying texts out in the rows of a batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from xlm.config import EmbedOptions, GenerateOptions, TrainOptions
from xlm.data.languages import Languages
from xlm.errors import DataError, warn
from xlm.nn.transformer import Transformer
from xlm.tasks.batch import Batch
from xlm.text.splitters import Frame
from xlm.text.tokenizer import Tokenizer

Piece = Tensor | Sequence[int]  # padded texts [rows, time], or special tokens for every row


class TextLayout:
    """The part of a `Task` that formats a user's text as its training text was formatted."""

    options: TrainOptions
    tokenizer: Tokenizer
    languages: Languages
    transformer: Transformer

    @property
    def frame(self) -> Frame:
        return self.tokenizer.splitter.frame or Frame()

    @property
    def verbatim(self) -> bool:
        """Whether the training text kept its whitespace (--lines document)."""
        return self.options.lines == "document"

    @property
    def continues_line(self) -> bool:
        """Whether a prompt follows a newline, and so is encoded without a leading space."""
        return self.verbatim and self.tokenizer.splitter.frame is None

    def opening(self) -> list[int]:
        """Return the ids that preceded a text in training, and so precede a prompt."""
        if self.tokenizer.splitter.frame and (self.frame.opening or self.verbatim):
            return list(self.frame.opening)
        newline = self.tokenizer.encode("\n", continued=True) if self.verbatim else []
        return newline or [self.tokenizer.eos_id]

    def around_sentence(self) -> tuple[Sequence[int], Sequence[int]]:
        """Return the special tokens before and after a single sentence."""
        if self.tokenizer.splitter.frame:
            return self.frame.opening, self.frame.closing
        return self.opening(), self.opening()

    @property
    def between(self) -> Sequence[int]:
        """The separator tokens between two texts."""
        return self.frame.between or [self.tokenizer.eos_id]

    def input_language(self, ids: Sequence[int], options: GenerateOptions | EmbedOptions) -> str:
        """Return the language to encode `ids` in. Without language embeddings, any will do."""
        if not self.options.lang_embed:
            return self.languages.names[0]
        counts = self.languages.counts
        if not options.lang and (counts is None or not counts.any(1).all()):
            warn("only languages of this model's last training text are guessed; see --lang")
        return self.language_of(ids, options)

    def language_of(self, ids: Sequence[int], options: GenerateOptions | EmbedOptions) -> str:
        if options.lang:
            return self.languages.find(options.lang, "--lang")
        return self.languages.guess(ids)

    def segment(self, language: str) -> int:
        return self.languages.names.index(language) if self.options.lang_embed else 0


def lay_out(
    task: TextLayout,
    sides: Sequence[Sequence[Piece]],
    languages: Sequence[str],
    *,
    apart: bool = False,
) -> Batch:
    """Pack one or two `sides` into each row of a bidirectional batch, without name or targets.

    With `apart`, the sides do not attend to each other, so each is encoded as if alone.
    """
    pad_id, config = task.tokenizer.pad_id, task.transformer.config
    rows = next(len(piece) for piece in sides[0] if isinstance(piece, Tensor))
    padded = [
        torch.cat([torch.as_tensor(piece, dtype=torch.long).expand(rows, -1) for piece in side], 1)
        for side in sides
    ]
    whole = torch.cat(padded, 1)
    ends, lengths = ((ids != pad_id).sum(1, keepdim=True) for ids in (padded[0], whole))
    steps = torch.arange(int(lengths.max())).expand(rows, -1)
    tokens = torch.full(steps.shape, pad_id)
    tokens[steps < lengths] = whole[whole != pad_id]
    if 0 < config.positions < tokens.size(1) - apart * int(ends.min()):
        raise DataError(f"an input of {tokens.size(1):,} tokens is too long for this model.")

    is_second = (steps >= ends) & (len(sides) > 1)
    positions = segments = parts = None
    # Without something to tell the sides apart, equal positions would be confused.
    if apart or task.options.lang_embed:
        positions = steps - ends * is_second
    if task.options.lang_embed:
        segments = torch.where(is_second, task.segment(languages[-1]), task.segment(languages[0]))
    elif config.segments > 1 and not apart:  # BERT's token types
        segments = is_second.long()
    if apart:
        parts = torch.where(steps < lengths, is_second.long(), len(sides))
        lengths = torch.full_like(lengths, tokens.size(1))  # the padding is a part of its own
    return Batch("", tokens, tokens, lengths[:, 0], positions, segments, parts=parts)
