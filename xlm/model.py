"""The Python inference API: `load`, and the `Model` that it returns."""

import dataclasses
import itertools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

from xlm.align.aligner import Aligner
from xlm.align.gold import Link
from xlm.align.options import AlignOptions
from xlm.checkpoint import Checkpoint
from xlm.classify.task import Classified
from xlm.config import EmbedOptions, EvaluateOptions, GenerateOptions, TrainOptions
from xlm.config.inference import LexiconOptions
from xlm.config.train import check_encoding
from xlm.decoding.filling import Filled
from xlm.dispatch import Dispatcher, Seeder, TaskFinder, at_each_temperature
from xlm.documents.formats import open_document
from xlm.documents.inline import Document
from xlm.errors import CheckpointError, DataError, OptionError, listed
from xlm.evaluation.evaluate import Details, evaluate
from xlm.finetune.adapters import Adapters
from xlm.huggingface.exporting import export
from xlm.inference.embedding import Embedder, Vectors
from xlm.inference.ensemble import Ensemble
from xlm.inference.precision import in_precision, inference_type
from xlm.inference.scoring import Score, score_texts
from xlm.inference.word_embedding import WordEmbedder
from xlm.lexicon.lexicon import Entry
from xlm.loading import load_checkpoint
from xlm.mine.margin import Mined, mine
from xlm.mine.options import MineOptions
from xlm.nn.device import pick_device
from xlm.paths import refuse_replacing, user_path
from xlm.portable import inference_entries, write_model
from xlm.privacy import Readers
from xlm.serve.options import DECODING, ServeOptions, require_server
from xlm.tables.commands import encode_with_tables
from xlm.tables.encoder import EncodedTable
from xlm.tables.task import table_task
from xlm.tag.task import Tagged
from xlm.tasks.base import Task
from xlm.tasks.batch import Output
from xlm.tasks.lookup import task_name
from xlm.tasks.masked import MaskedLM
from xlm.tasks.multitask import MultiTaskModel
from xlm.tasks.translation import TranslationLM
from xlm.text.tokenizer import MASK, checked
from xlm.textfile import open_bytes

if TYPE_CHECKING:
    from xlm.serve.server import Server

Result = TypeVar("Result")
Record = Mapping[str, Any]
Data = str | os.PathLike[str]
TableInput = Mapping[str, Any] | Data


def load(
    checkpoint: str | os.PathLike[str] = "checkpoints",
    *,
    device: str = "auto",
    task: str | type[Task] | Sequence[str | type[Task]] | None = None,
    precision: str = "float32",
) -> "Model":
    """Open a checkpoint, a run folder's best, or a Hugging Face folder or name.

    A custom `task` must be given again, by its name or as its class. `precision` may also be
    bfloat16, float16 or auto, as in training.
    """
    name = None if task is None else task_name(task)
    return Model(load_checkpoint(os.fspath(checkpoint)), device, name, precision)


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
        self._device = pick_device(device)
        self._dtype = inference_type(precision, self._device)
        self._trained = in_precision(checkpoint.network(task), self._dtype, self._device)
        self._scores = checkpoint.scores
        self._trained_digests = checkpoint.state.get("data", {}).get("train", ())
        self._has_untrained_head = checkpoint.state.get("untrained_head", False)
        # Exports and the adapters' fingerprints need the weights as they were stored. The file is
        # mapped into memory, so it is kept open only if rounding has changed them.
        is_rounded = self._dtype.itemsize < 4
        self._unrounded_checkpoint = checkpoint if is_rounded else None
        self._entries = inference_entries(checkpoint)
        self._ensemble_members: dict[str, MultiTaskModel] = {}

        self.path = checkpoint.path
        self.tokenizer = self._trained.tokenizer
        self.languages = self._trained.languages.names
        self.tasks = self._trained.by_name
        # How training read its files. The commands look for the same columns in their --input.
        self.file_layouts: dict[str, Any] = checkpoint.state.get("file_layouts", {})
        self.adapters = [*self._trained.earlier_adapters, *self._trained.options.adapters]

    def __repr__(self) -> str:
        return f"<xlm.Model {'+'.join(self.tasks)} ({', '.join(self.languages)}) from {self.path}>"

    # Writing text

    def generate(self, prompt: str | Record | Sequence[str | Record] = "", **options: Any) -> Any:
        """Return the output text for `prompt`, by the model's task. A record may be a dict."""
        prompts = _as_prompts(prompt)
        outputs = self.dispatcher(**options)(prompts)
        return _one_or_all(prompt, _results_of(outputs))

    def translate(self, text: str | Sequence[str], *, details: bool = False, **options: Any) -> Any:
        """Translate `text` into the language `to`. With `details`, a result is a jsonl row."""
        outputs = self.translations(_as_list(text), **options)
        return _one_or_all(text, _results_of(outputs, details))

    def translate_document(
        self, path: Data, *, encoding: str | None = None, details: bool = False, **options: Any
    ) -> Any:
        """Return the bytes of a file whose text is translated: subtitles, HTML, XLIFF or PO.

        With `details`, return a jsonl row for each of its texts instead.
        """
        check_encoding(encoding)
        with open_bytes(user_path(path)) as file:
            document = open_document(os.fspath(path), file.read(), encoding)
        origin, target = self.direction_of(document, **options)
        results = self.translations(document.sources, **options | {"lang": origin, "to": target})
        outputs = [output for (output,) in results]
        if details:
            pairs = zip(document.sources, outputs, strict=True)
            return [{"source": source} | output.row() for source, output in pairs]
        return document.translated([output.text for output in outputs], (origin, target))

    def lexicon(self, **options: Any) -> list[Entry]:
        """Return a translator's word list, from the language `lang` into the language `to`."""
        settings = LexiconOptions.of(options)
        translator = TaskFinder(self.network(settings.adapter).by_name, self.path).translator()
        return list(translator.lexicon(settings.lang, settings.to).entries())

    @overload
    def fill(self, text: str, **options: Any) -> Filled: ...
    @overload
    def fill(self, text: Sequence[str], **options: Any) -> list[Filled]: ...
    def fill(self, text: str | Sequence[str], **options: Any) -> Filled | list[Filled]:
        """Fill each <mask> in `text`, or in `source<TAB>target`, and list the candidates."""
        settings = GenerateOptions.of(options)
        finder = self._finder(settings)
        texts = _as_list(text)
        # Single texts and pairs are filled by different tasks.
        indices_by_task: dict[MaskedLM | TranslationLM, list[int]] = {}
        for index, masked_text in enumerate(texts):
            if MASK not in masked_text:
                raise DataError(f"{masked_text!r} has no {MASK} to fill.")
            indices_by_task.setdefault(finder.filler(masked_text), []).append(index)

        filled: dict[int, Filled] = {}
        for task, indices in indices_by_task.items():
            group = [texts[index] for index in indices]
            filled.update(zip(indices, task.fill(group, settings), strict=True))
        return _one_or_all(text, [filled[index] for index in range(len(texts))])

    # Scoring and labelling it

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
        tasks = self.predicting_network(settings.adapter).by_name
        return _one_or_all(text, list(score_texts(tasks, _as_prompts(text), settings)))

    @overload
    def classify(self, text: str, **options: Any) -> Classified: ...
    @overload
    def classify(self, text: Sequence[str], **options: Any) -> list[Classified]: ...
    def classify(self, text: str | Sequence[str], **options: Any) -> Classified | list[Classified]:
        """Predict the label of `text`, or of the pair `first<TAB>second`."""
        settings = GenerateOptions.of(options)
        classifier = self._finder(settings).classifier()
        return _one_or_all(text, classifier.classify(_as_list(text), settings))

    @overload
    def tag(self, text: str, **options: Any) -> Tagged: ...
    @overload
    def tag(self, text: Sequence[str | Sequence[str]], **options: Any) -> list[Tagged]: ...
    def tag(self, text: Sequence[str | Sequence[str]], **options: Any) -> Tagged | list[Tagged]:
        """Tag a text, split as the training words were. In a list, one may be a list of words."""
        settings = GenerateOptions.of(options)
        tagger = self._finder(settings).tagger()
        sentences = [text] if isinstance(text, str) else text
        are_split = [isinstance(sentence, list | tuple) for sentence in sentences]
        split = list(itertools.compress(sentences, are_split))
        raw = [sentence for sentence in sentences if not isinstance(sentence, list | tuple)]
        for sentence in raw:
            checked(sentence)
        of_split = iter(tagger.tag(split, settings))
        of_raw = iter(tagger.tag_texts(list(map(str, raw)), settings))
        return _one_or_all(text, [next(of_split if is_split else of_raw) for is_split in are_split])

    def evaluate(self, data: Data | Sequence[Data], **options: Any) -> dict[str, Any]:
        """Return the scores that `xlm evaluate --json` prints. `data` is as for --train."""
        specs = TrainOptions.declared()["valid"].convert(data)
        return self.evaluate_in_detail(specs, EvaluateOptions.of(options), details=None)

    def evaluate_in_detail(
        self, data: Sequence[str], options: EvaluateOptions, details: Details | None
    ) -> dict[str, Any]:
        """For the commands: evaluate, and put what was scored in `details`."""
        network = self.network(options.adapter)
        ensemble = self._ensemble(options.ensemble)
        return evaluate(network, data, options, ensemble, self._trained_digests, details)

    # Using its hidden states

    def embed(self, text: str | Sequence[str], **options: Any) -> Any:
        """Return sentence embeddings, [dim] or [texts, dim]. Options are as for `xlm embed`.

        With `words=True`, a text gives [words, dim], and a list of texts a list of those.
        """
        settings = EmbedOptions.of(options)
        network = self.network(settings.adapter)
        if settings.words:
            return _one_or_all(text, WordEmbedder(network, settings).by_text(_as_list(text)))
        embedder = Embedder(network, settings)
        vectors, language_ids = embedder(_as_list(text))
        vectors = embedder.finish(vectors, language_ids)
        return vectors[0] if isinstance(text, str) else vectors

    @overload
    def align(self, source: str, target: str, **options: Any) -> list[Link]: ...
    @overload
    def align(
        self, source: Sequence[str], target: Sequence[str], **options: Any
    ) -> list[list[Link]]: ...
    def align(
        self, source: str | Sequence[str], target: str | Sequence[str], **options: Any
    ) -> list[Link] | list[list[Link]]:
        """Return a pair's links (i, j), between words split at spaces and counted from 0.

        Options are as for `xlm align`, which also scores links against --gold.
        """
        settings = AlignOptions.of(options)
        sources = _as_list(source)
        targets = _as_list(target)
        if len(sources) != len(targets):
            raise DataError(f"there are {len(sources)} source(s), but {len(targets)} target(s).")
        aligner = Aligner(self.network(settings.adapter), settings)
        links = list(aligner(list(zip(sources, targets, strict=True))))
        return _one_or_all(source, links)

    def mine(self, sources: Sequence[str], targets: Sequence[str], **options: Any) -> list[Mined]:
        """Return the translations among two lists of sentences. Options are as for `xlm mine`."""
        if isinstance(sources, str | os.PathLike) or isinstance(targets, str | os.PathLike):
            raise DataError("mining takes two lists of sentences. For files, use `xlm mine`.")
        settings = MineOptions.of(options)
        return mine(self.network(settings.adapter), [sources, targets], settings)

    @overload
    def encode_table(
        self, text: str, table: TableInput, **options: Any
    ) -> EncodedTable[Vectors]: ...
    @overload
    def encode_table(
        self, text: Sequence[str], table: TableInput | Sequence[TableInput], **options: Any
    ) -> list[EncodedTable[Vectors]]: ...
    def encode_table(
        self,
        text: str | Sequence[str],
        table: TableInput | Sequence[TableInput],
        *,
        encoding: str | None = None,
        header_line: int | None = None,
        **options: Any,
    ) -> EncodedTable[Vectors] | list[EncodedTable[Vectors]]:
        """Jointly encode `text` and `table`; return a vector for each token and each column.

        A table is {"header": […], "rows": [[…], …]}, or the path of a CSV or TSV file. Several
        texts take one table for all, or one each. Options are those of `xlm embed`.
        """
        settings = EmbedOptions.of(options)
        task = table_task(self.network(settings.adapter).by_name)
        check_encoding(encoding)
        encoded = encode_with_tables(task, _as_list(text), table, settings, encoding, header_line)
        return _one_or_all(text, encoded)

    # Exporting it

    def export(
        self,
        folder: str | os.PathLike[str],
        *,
        as_: str | None = None,
        adapter: str | None = None,
        overwrite: bool = False,
        ngrams: bool = True,
    ) -> Path:
        """Write a folder for transformers. `as_` is causal, masked, classifier or tagger.

        With `as_="model"` or `"adapter"`, it writes one file for xlm instead. A classifier or a
        tagger that uses n-grams is refused for transformers, unless `ngrams=False` asks for its
        network alone.
        """
        unrounded = self._unrounded()
        if unrounded is not None:
            return unrounded.export(
                folder, as_=as_, adapter=adapter, overwrite=overwrite, ngrams=ngrams
            )
        path = user_path(folder)
        if not ngrams and (as_ in ("model", "adapter") or (adapter and not as_)):
            raise OptionError("--no-ngrams is for transformers. A file for xlm keeps them.")
        if as_ == "model":
            if adapter:
                raise OptionError("--as model keeps all of the adapters. Leave out --adapter.")
            write_model(self._trained, self._entries, self.path, path, overwrite)
            return path
        if as_ == "adapter" or (adapter and not as_):
            self._adapters.export(adapter, path, overwrite)
            return path
        refuse_replacing(path / "config.json", checkpoint=self.path)
        # A private model's vocabulary and weights tell of its text in any format.
        readers = Readers.of([self.path], path)
        export(
            self.predicting_network(adapter), self._scores, path, as_, overwrite, readers, ngrams
        )
        return path

    # Serving it

    def serve(self, **options: Any) -> None:
        """Answer over HTTP until Ctrl-C. Options are as for `xlm serve`."""
        self.server(**options).run()

    def server(self, **options: Any) -> "Server":
        """Return a server that has its `url`, and that a thread can `run` and another `stop`."""
        decoding = {name: options.pop(name) for name in DECODING if name in options}
        settings = ServeOptions.of(options)
        require_server()
        from xlm.serve.server import Server

        return Server(self, settings, decoding)

    # For the commands, which work through files of any size

    def network(self, adapter: str | None = None) -> MultiTaskModel:
        """Return the transformer with its tasks: as it was last trained, or with `adapter`."""
        if adapter is None:
            return self._trained
        return in_precision(self._adapters.network(adapter), self._dtype, self._device)

    def predicting_network(self, adapter: str | None = None) -> MultiTaskModel:
        """Return `network`, for a use that needs its predictions and not just its hidden states."""
        if self._has_untrained_head and adapter is None:
            raise CheckpointError(
                f"{self.path} was saved without a head that xlm can use, so its predictions would "
                "be random. Train one with `xlm train --init`. It can embed, align and mine as is."
            )
        return self.network(adapter)

    def translations(self, texts: Sequence[str], **options: Any) -> list[list[Output]]:
        settings = GenerateOptions.each_of(options)
        translator = self._finder(settings[0]).translator()
        translator = self._ensemble(settings[0].ensemble).join(translator)
        requests = Seeder(settings[0].seed).requests(texts)
        return at_each_temperature(translator.translate, requests, settings)

    def direction_of(self, document: Document, **options: Any) -> tuple[str, str]:
        """Choose by the options, by the languages that a document names, or else by its text."""
        settings, *others = GenerateOptions.each_of(options)
        if others or settings.num_samples > 1 or settings.as_is or settings.max_new_tokens:
            raise OptionError(
                "a document gets one whole translation, with its markup. Leave out --num-samples, "
                "--max-new-tokens, --as-is and further temperatures."
            )
        translator = self._finder(settings).translator()
        origin, target = [translator.languages.nearest(name) for name in document.languages]
        asked = settings.to and translator.languages.find(settings.to, "--to")
        if document.languages[1] and not asked and not target:
            raise OptionError(
                f"the document is to be in {document.languages[1]}, and this model knows "
                f"{listed(self.languages)}. If it is one of those, name it with --to."
            )
        if target and asked and target != asked:
            raise OptionError(f"the document is to be in {target}, and not in {asked}.")
        settings = dataclasses.replace(settings, lang=settings.lang or origin, to=asked or target)
        return translator.direction_of(document.sources, settings)

    def dispatcher(self, **options: Any) -> Dispatcher:
        """Return `generate` as an object, to call on one chunk of prompts after another."""
        settings = GenerateOptions.each_of(options)
        tasks = self._tasks_for(settings[0])
        return Dispatcher(tasks, self.path, settings, self._ensemble(settings[0].ensemble))

    def _finder(self, options: GenerateOptions) -> TaskFinder:
        return TaskFinder(self._tasks_for(options), self.path)

    def _tasks_for(self, options: GenerateOptions) -> Mapping[str, Task]:
        network = self.predicting_network(options.adapter)
        if options.template and not getattr(network.options, "template", ()):
            raise OptionError(
                f"{self.path} has no template. One is trained with `xlm train --template`."
            )
        return network.by_name

    def _ensemble(self, names: Sequence[str]) -> Ensemble:
        """Open the checkpoints of --ensemble. They stay open until a call names others."""
        if names:
            members = {}
            for name in names:
                members[name] = self._ensemble_members.get(name) or self._open_member(name)
            self._ensemble_members = members
        return Ensemble([(name, self._ensemble_members[name]) for name in names])

    def _open_member(self, name: str) -> MultiTaskModel:
        checkpoint = load_checkpoint(name)
        task = self._trained.options.task
        # By opening this model, the user has allowed the code of its tasks, and of no others.
        return checkpoint.network(task if checkpoint.options.task == task else None)

    def _unrounded(self) -> "Model | None":
        """Open the model again in float32, if this one is rounded to 16 bits."""
        if self._unrounded_checkpoint is None:
            return None
        return Model(self._unrounded_checkpoint, "cpu", self._trained.options.task)

    @cached_property
    def _adapters(self) -> Adapters:
        unrounded = self._unrounded()
        stored = None if unrounded is None else unrounded.network()
        return Adapters(self._trained, self.path, stored)


def _as_list(text: str | Sequence[str]) -> list[str]:
    texts = text if isinstance(text, Iterable) and not isinstance(text, str) else [text]
    return [checked(item) for item in texts]


def _as_prompts(prompt: str | Record | Sequence[str | Record]) -> list[str]:
    """Return a list of texts, in which each record has become JSON."""
    if isinstance(prompt, os.PathLike):
        raise DataError(f"a prompt is a text or a dict. For a file: xlm generate --input {prompt}")
    items = [prompt] if isinstance(prompt, str | Mapping) else prompt
    texts = []
    for item in items:
        texts.append(json.dumps(dict(item), default=str) if isinstance(item, Mapping) else item)
    return texts


def _results_of(outputs: Sequence[Sequence[Output]], as_rows: bool = False) -> list[Any]:
    """Return each prompt's output, as its text or its jsonl row, or a list if it has several."""
    results = []
    for samples in outputs:
        values = [output.row() if as_rows else output.text for output in samples]
        results.append(values if len(values) > 1 else values[0])
    return results


def _one_or_all(argument: object, results: list[Result]) -> Result | list[Result]:
    """Return one result if the caller passed one text or record, and else the list."""
    return results[0] if isinstance(argument, str | Mapping) else results
