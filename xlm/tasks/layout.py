"""Where special tokens go around a text, and packing texts into the rows of a batch.

Training and inference share a task's layout, so that a user's text looks as the training text did.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from xlm.config import EmbedOptions, GenerateOptions, TrainOptions
from xlm.data.languages import Languages
from xlm.errors import DataError, warn
from xlm.nn.transformer import TransformerConfig
from xlm.tasks.batch import Batch
from xlm.text.splitters import Frame
from xlm.text.tokenizer import Tokenizer

Piece = Tensor | Sequence[int]  # padded texts [rows, time], or special tokens for every row


class TokenLayout:
    """The layout of running text that is read in both directions."""

    window_overlap = 0  # tokens that each window of a stream repeats from the one before

    def __init__(
        self,
        tokenizer: Tokenizer,
        languages: Languages,
        options: TrainOptions,
        config: TransformerConfig,
    ) -> None:
        self.tokenizer = tokenizer
        self.languages = languages
        self.options = options
        self.config = config
        # An imported model expects tokens of its own around a text, such as [CLS] and [SEP].
        self.is_imported = tokenizer.splitter.frame is not None
        self.frame = tokenizer.splitter.frame or Frame()
        self.between: Sequence[int] = self.frame.between or [tokenizer.eos_id]  # two texts
        self.verbatim = options.lines == "document"  # whether the text kept its whitespace
        # A prompt then follows a newline, and so is encoded without a leading space.
        self.continues_line = self.verbatim and not self.is_imported

    # Special tokens

    def opening(self) -> list[int]:
        """Return the ids that preceded a text in training, and so precede a prompt."""
        if self.is_imported and (self.frame.opening or self.verbatim):
            return list(self.frame.opening)
        if self.verbatim:
            newline = self.tokenizer.encode("\n", continued=True)
            if newline:
                return newline
        return [self.tokenizer.eos_id]

    def around_sentence(self) -> tuple[Sequence[int], Sequence[int]]:
        """Return the special tokens before and after a single sentence."""
        if self.is_imported:
            return self.frame.opening, self.frame.closing
        return self.opening(), self.opening()

    def prefix(self, tokens: Tensor) -> Tensor | None:
        """Return how many tokens of each row attend in both directions: all but the padding."""
        return (tokens != self.tokenizer.pad_id).sum(1)

    # Languages

    def segment(self, language: str) -> int:
        """Return the index of a language's embedding."""
        if not self.options.lang_embed:
            return 0
        return self.languages.names.index(language)

    def language_of(self, ids: Sequence[int], options: GenerateOptions | EmbedOptions) -> str:
        """Return the language that --lang names, or else guess that of `ids`."""
        if options.lang:
            return self.languages.find(options.lang, "--lang")
        return self.languages.guess(ids)

    def input_language(self, ids: Sequence[int], options: GenerateOptions | EmbedOptions) -> str:
        """Return the language to encode `ids` in. Without language embeddings, any will do."""
        if not self.options.lang_embed:
            return self.languages.names[0]
        counts = self.languages.counts  # [languages, vocabulary]
        if not options.lang and (counts is None or not counts.any(1).all()):
            warn("only languages of this model's last training text are guessed; see --lang")
        return self.language_of(ids, options)

    # Rows

    def pack(
        self, sides: Sequence[Sequence[Piece]], languages: Sequence[str], *, apart: bool = False
    ) -> Batch:
        """Pack one or two `sides` into each row of a bidirectional batch, without name or targets.

        A side is a list of pieces, such as [[cls], texts, [sep]]. All padding moves to the end of
        the row. With `apart`, the sides do not attend to each other: each is encoded as if alone.
        """
        pad_id = self.tokenizer.pad_id
        padded_sides = [_concatenate(pieces) for pieces in sides]
        with_gaps = torch.cat(padded_sides, 1)
        is_token = with_gaps != pad_id
        lengths = is_token.sum(1, keepdim=True)  # [rows, 1]
        first_lengths = (padded_sides[0] != pad_id).sum(1, keepdim=True)  # [rows, 1]
        width = int(lengths.max())
        steps = torch.arange(width).expand(len(lengths), -1)  # [rows, time]
        tokens = torch.full(steps.shape, pad_id)
        tokens[steps < lengths] = with_gaps[is_token]

        positions_needed = width - int(first_lengths.min()) if apart else width
        if self.config.positions and positions_needed > self.config.positions:
            raise DataError(f"an input of {width:,} tokens is too long for this model.")

        in_second = torch.zeros_like(tokens, dtype=torch.bool)
        if len(sides) > 1:
            in_second = steps >= first_lengths

        # Positions restart at the second side only if something else tells the sides apart.
        positions = None
        if apart or self.options.lang_embed:
            positions = torch.where(in_second, steps - first_lengths, steps)

        segments = None
        if self.options.lang_embed:
            first_segment = self.segment(languages[0])
            segments = torch.where(in_second, self.segment(languages[-1]), first_segment)
        elif self.config.segments > 1 and not apart:  # BERT's token types
            segments = in_second.long()

        prefix = lengths[:, 0]
        parts = None
        if apart:
            # The padding is a part of its own, so the prefix need not end before it.
            parts = torch.where(steps < lengths, in_second.long(), len(sides))
            prefix = torch.full_like(prefix, width)
        return Batch(
            name="",
            tokens=tokens,
            targets=tokens,
            prefix=prefix,
            positions=positions,
            segments=segments,
            parts=parts,
        )


class CausalLayout(TokenLayout):
    """The layout of text that is read from left to right."""

    window_overlap = 1  # A window's last token is only a target, so the next one reads it.

    def around_sentence(self) -> tuple[Sequence[int], Sequence[int]]:
        return self.opening(), ()

    def prefix(self, tokens: Tensor) -> None:
        return None


class LabelledLayout(TokenLayout):
    """The layout of a text to label or to tag, which has a special token at each end."""

    def around_sentence(self) -> tuple[Sequence[int], Sequence[int]]:
        eos = [self.tokenizer.eos_id]
        return self.frame.opening or eos, self.frame.closing or eos


def _concatenate(pieces: Sequence[Piece]) -> Tensor:
    """Join a side's pieces into [rows, time], repeating the special tokens in every row."""
    rows = max(len(piece) for piece in pieces if isinstance(piece, Tensor))
    columns = [torch.as_tensor(piece, dtype=torch.long).expand(rows, -1) for piece in pieces]
    return torch.cat(columns, 1)
