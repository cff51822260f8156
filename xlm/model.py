"""The Python inference API: `load`, and the `Model` that it returns."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

from xlm.checkpoint import Checkpoint
from xlm.config import EmbedOptions, EvaluateOptions, GenerateOptions, TrainOptions
from xlm.config.train import check_encoding
from xlm.decoding.filling import Candidate, Filled
from xlm.errors import CheckpointError, DataError, OptionError
from xlm.inference.dispatch import Dispatcher
from xlm.inference.embedding import Embedder, Vectors
from xlm.inference.precision import in_precision, inference_type
from xlm.inference.scoring import Score, score_texts
from xlm.loading import load_checkpoint
from xlm.nn.device import pick_device
from xlm.paths import refuse_replacing, user_path
from xlm.tasks.base import Task
from xlm.tasks.lookup import task_name
from xlm.tasks.multitask import MultiTaskModel
from xlm.text.tokenizer import MASK, checked

if TYPE_CHECKING:
    from xlm.align.gold import Link
    from xlm.finetune.adapters import Adapters
    from xlm.mine.margin import Mined
    from xlm.tables.inference import EncodedTable
    from xlm.tag.task import Tagged

T = TypeVar("T")
Record = Mapping[str, Any]
Data = str | os.PathLike[str]
TableInput = Mapping[str, Any] | Data


@dataclass(frozen=True)
class Classified:
    label: str
    probability: float
    probabilities: dict[str, float]  # every label's, the likeliest first


class Model:
    """A trained model. Its methods return one result for a string, and a list for a list.

    Options are the flags of `xlm generate`, as keywords. With `num_samples` above 1 or several
    temperatures, each result is itself a list. `adapter` names one of `adapters`, or a file.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: str = "auto",
        task: str | None = None,
        precision: str = "float32",
    ) -> None:
        dtype = inference_type(precision, place := pick_device(device))
        self._placed = partial(in_precision, dtype=dtype, device=place)
        network = self._placed(checkpoint.network(task))
        # Exports and the adapters' fingerprints need the weights as they were stored.
        self._unrounded = None if dtype.itemsize == 4 else partial(Model, checkpoint, "cpu", task)
        self.path = checkpoint.path
        self.tokenizer = network.tokenizer
        self.languages = network.languages.names
        self.tasks = network.by_name
        self.adapters = [*network.earlier_adapters, *network.options.adapters]
        self._trained, self._scores = network, checkpoint.scores

    def __repr__(self) -> str:
        return f"<xlm.Model {'+'.join(self.tasks)} ({', '.join(self.languages)}) from {self.path}>"

    @cached_property
    def _adapters(self) -> "Adapters":
        from xlm.finetune.adapters import Adapters

        stored = self._unrounded()._trained if self._unrounded else None
        return Adapters(self._trained, self.path, stored)

    def _network(self, adapter: str | None) -> MultiTaskModel:
        return self._trained if adapter is None else self._placed(self._adapters.network(adapter))

    def generate(self, prompt: str | Record | Sequence[str | Record] = "", **options: Any) -> Any:
        """Return the output text for `prompt`, by the model's task. A record may be a dict."""
        return self._texts(_as_text(prompt), options)

    def _dispatcher(self, options: dict[str, Any], job: str | None = None) -> Dispatcher:
        each = GenerateOptions.each_of(options)
        network = self._network(each[0].adapter)
        if each[0].template and not getattr(network.options, "template", ()):
            raise OptionError(
                f"{self.path} has no template. One is trained with `xlm train --template`."
            )
        return Dispatcher(network.by_name, self.path, each, job)

    def translate(self, text: str | Sequence[str], **options: Any) -> Any:
        """Translate `text` into the language `to`."""
        from xlm.tasks.translation import TRANSLATE

        return self._texts(text, options, TRANSLATE)

    def _texts(
        self, text: str | Sequence[str], options: dict[str, Any], job: str | None = None
    ) -> Any:
        respond = self._dispatcher(options, job)

        def run(texts: list[str]) -> list[Any]:
            found = [[output.text for output in outputs] for outputs in respond(texts)]
            return [samples if len(samples) > 1 else samples[0] for samples in found]

        return _one_or_many(text, run)

    @overload
    def fill(self, text: str, **options: Any) -> Filled: ...
    @overload
    def fill(self, text: Sequence[str], **options: Any) -> list[Filled]: ...
    def fill(self, text: str | Sequence[str], **options: Any) -> Filled | list[Filled]:
        """Fill each <mask> in `text`, or in `source<TAB>target`, and list the candidates."""
        respond = self._dispatcher(options)

        def run(texts: list[str]) -> list[Filled]:
            for each in texts:
                if MASK not in checked(each):
                    raise DataError(f"{each!r} has no {MASK} to fill.")
            outputs = [output for output, *_ in respond(texts)]
            if not all("candidates" in output.details for output in outputs):
                raise CheckpointError(
                    f"this {'+'.join(self.tasks)} model was not trained to fill masks. Use its "
                    "`generate`, or train it with --task masked."
                )
            found = ((output.text, output.details["candidates"]) for output in outputs)
            return [
                Filled(t, tuple(tuple(Candidate(**c) for c in m) for m in ms)) for t, ms in found
            ]

        return _one_or_many(text, run)

    @overload
    def score(self, text: str | Record, **options: Any) -> Score: ...
    @overload
    def score(self, text: Sequence[str | Record], **options: Any) -> list[Score]: ...
    def score(
        self, text: str | Record | Sequence[str | Record], **options: Any
    ) -> Score | list[Score]:
        """Return the log-probability of `text`, or of the target of a pair or a record."""
        settings = GenerateOptions.of(options)
        settings.refuse_ensemble("score a text")
        tasks = self._network(settings.adapter).by_name
        return _one_or_many(_as_text(text), lambda texts: [*score_texts(tasks, texts, settings)])

    @overload
    def classify(self, text: str, **options: Any) -> Classified: ...
    @overload
    def classify(self, text: Sequence[str], **options: Any) -> list[Classified]: ...
    def classify(self, text: str | Sequence[str], **options: Any) -> Classified | list[Classified]:
        """Predict the label of `text`, or of the pair `first<TAB>second`."""
        from xlm.classify.task import LABEL

        respond = self._dispatcher(options, LABEL)
        return _one_or_many(
            text,
            lambda texts: [Classified(each.text, **each.details) for each, *_ in respond(texts)],
        )

    @overload
    def tag(self, text: str, **options: Any) -> "Tagged": ...
    @overload
    def tag(self, text: Sequence[str | Sequence[str]], **options: Any) -> "list[Tagged]": ...
    def tag(self, text: Sequence[str | Sequence[str]], **options: Any) -> "Tagged | list[Tagged]":
        """Tag the words of a sentence, split at spaces. In a list, one may be a list of words."""
        from xlm.tag.task import TAG, Tagger

        respond = self._dispatcher(options, TAG)
        respond.check("")
        task = next(task for task in respond.tasks if isinstance(task, Tagger))
        given = [text] if isinstance(text, str) else text
        words = [s if isinstance(s, list | tuple) else checked(s).split() for s in given]
        found = task.tag(words, GenerateOptions.of(options))
        return found[0] if isinstance(text, str) else found

    @overload
    def align(self, source: str, target: str, **options: Any) -> "list[Link]": ...
    @overload
    def align(
        self, source: Sequence[str], target: Sequence[str], **options: Any
    ) -> "list[list[Link]]": ...
    def align(
        self, source: str | Sequence[str], target: str | Sequence[str], **options: Any
    ) -> "list[Link] | list[list[Link]]":
        """Return a pair's links (i, j), between words split at spaces and counted from 0.

        Options are as for `xlm align`, which also scores links against --gold.
        """
        from xlm.align.aligner import Aligner
        from xlm.align.options import AlignOptions

        settings = AlignOptions.of(options)
        first, second = (
            [*map(checked, [side] if isinstance(side, str) else side)] for side in (source, target)
        )
        if len(first) != len(second):
            raise DataError(f"there are {len(first)} source(s), but {len(second)} target(s).")
        pairs = list(zip(first, second, strict=True))
        links = list(Aligner(self._network(settings.adapter), settings)(pairs))
        return links[0] if isinstance(source, str) else links

    def mine(self, sources: Sequence[str], targets: Sequence[str], **options: Any) -> "list[Mined]":
        """Return the translations among two lists of sentences. Options are as for `xlm mine`."""
        from xlm.mine.margin import mine
        from xlm.mine.options import MineOptions

        if isinstance(sources, str | os.PathLike) or isinstance(targets, str | os.PathLike):
            raise DataError("mining takes two lists of sentences. For files, use `xlm mine`.")
        settings = MineOptions.of(options)
        return mine(self._network(settings.adapter), [sources, targets], settings)

    def embed(self, text: str | Sequence[str], **options: Any) -> Any:
        """Return sentence embeddings, [dim] or [texts, dim]. Options are as for `xlm embed`.

        With `words=True`, a text gives [words, dim], and a list of texts a list of those.
        """
        settings = EmbedOptions.of(options)
        if settings.words:
            from xlm.inference.word_embedding import WordEmbedder

            return _one_or_many(
                text, WordEmbedder(self._network(settings.adapter), settings).by_text
            )
        embedder = Embedder(self._network(settings.adapter), settings)
        vectors = embedder.finish(*embedder([text] if isinstance(text, str) else list(text)))
        return vectors[0] if isinstance(text, str) else vectors

    @overload
    def encode_table(
        self, text: str, table: TableInput, **options: Any
    ) -> "EncodedTable[Vectors]": ...
    @overload
    def encode_table(
        self, text: Sequence[str], table: TableInput | Sequence[TableInput], **options: Any
    ) -> "list[EncodedTable[Vectors]]": ...
    def encode_table(
        self,
        text: str | Sequence[str],
        table: TableInput | Sequence[TableInput],
        *,
        encoding: str | None = None,
        header_line: int | None = None,
        **options: Any,
    ) -> "EncodedTable[Vectors] | list[EncodedTable[Vectors]]":
        """Jointly encode `text` and `table`; return a vector for each token and each column.

        A table is {"header": […], "rows": [[…], …]}, or the path of a CSV or TSV file. Several
        texts take one table for all, or one each. Options are those of `xlm embed`.
        """
        from xlm.tables.commands import encode_given
        from xlm.tables.task import table_task

        settings = EmbedOptions.of(options)
        task = table_task(self._network(settings.adapter).by_name)
        check_encoding(encoding)
        return _one_or_many(
            text, lambda texts: encode_given(task, texts, table, settings, encoding, header_line)
        )

    def evaluate(self, data: Data | Sequence[Data], **options: Any) -> dict[str, Any]:
        """Return the scores that `xlm evaluate --json` prints. `data` is as for --train."""
        from xlm.evaluation.evaluate import evaluate

        specs = TrainOptions.declared()["valid"].convert(data)
        settings = EvaluateOptions.of(options)
        return evaluate(self._network(settings.adapter), specs, settings)

    def export(
        self,
        folder: str | os.PathLike[str],
        *,
        as_: str | None = None,
        adapter: str | None = None,
        overwrite: bool = False,
    ) -> Path:
        """Write a folder for transformers. `as_` is causal, masked, classifier or tagger.

        With `as_="adapter"`, it writes one file instead.
        """
        from xlm.huggingface.exporting import export

        if self._unrounded:
            return self._unrounded().export(folder, as_=as_, adapter=adapter, overwrite=overwrite)
        path = user_path(folder)
        if as_ == "adapter" or (adapter and not as_):
            self._adapters.export(adapter, path, overwrite)
            return path
        refuse_replacing(path / "config.json", checkpoint=self.path)
        export(self._network(adapter), self._scores, path, as_, overwrite)
        return path


def _as_text(given: Any) -> str | list[str]:
    def text(each: Any) -> Any:
        return json.dumps(dict(each), default=str) if isinstance(each, Mapping) else each

    if isinstance(given, os.PathLike):
        raise DataError(f"a prompt is a text or a dict. For a file: xlm generate --input {given}")
    return cast(str, text(given)) if isinstance(given, str | Mapping) else list(map(text, given))


def _one_or_many(text: str | Sequence[str], run: Callable[[list[str]], list[T]]) -> T | list[T]:
    return run([text])[0] if isinstance(text, str) else run(list(text))


def load(
    checkpoint: str | os.PathLike[str] = "checkpoints",
    *,
    device: str = "auto",
    task: str | type[Task] | Sequence[str | type[Task]] | None = None,
    precision: str = "float32",
) -> Model:
    """Open a checkpoint, a run folder's best, or a Hugging Face folder or name.

    A custom `task` must be given again, by its name or as its class. `precision` may also be
    bfloat16, float16 or auto, as in training.
    """
    name = None if task is None else task_name(task)
    return Model(load_checkpoint(os.fspath(checkpoint)), device, name, precision)
