"""The endpoints: LibreTranslate's, and under /api those that the page needs besides."""

import asyncio
import json
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from importlib import resources
from typing import Any, NamedTuple, Protocol
from urllib.parse import parse_qsl

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Message

from xlm.data.languages import identify
from xlm.dispatch import Dispatcher
from xlm.documents.formats import open_document
from xlm.documents.html_page import HtmlPage
from xlm.documents.inline import Document
from xlm.errors import DataError, OptionError, XLMError, listed
from xlm.serve.batching import Batcher, QueueFull
from xlm.serve.guard import Guard, error_response
from xlm.serve.options import ServeOptions
from xlm.tasks.batch import Output
from xlm.tasks.multitask import MultiTaskModel
from xlm.tasks.translation import TranslationLM
from xlm.text.tokenizer import checked

Endpoint = Callable[[Request], Awaitable[Response]]
Fields = Mapping[str, Any]

_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}
_BYTES_A_CHARACTER = 12  # as JSON or a form escapes one, at worst
_BYTES_BESIDE_TEXT = 4096
_MOST_ALTERNATIVES = 9
_SURE = 0.99  # of a text's language, to leave it as it is because that is the target


class Model(Protocol):
    """What the server needs of `xlm.Model`, which imports it."""

    def predicting_network(self, adapter: str | None) -> MultiTaskModel: ...
    def dispatcher(self, **options: Any) -> Dispatcher: ...
    def translations(self, texts: Sequence[str], **options: Any) -> list[list[Output]]: ...
    def direction_of(self, document: Document, **options: Any) -> tuple[str, str]: ...


class _Key(NamedTuple):
    """What to do with a request's texts. Without languages, it is what `generate` would."""

    lang: str | None = None
    to: str | None = None
    num_samples: int = 1


def build_app(
    model: Model, options: ServeOptions, decoding: Mapping[str, Any], host_names: set[str]
) -> Starlette:
    """`decoding` has options of `generate`, for all requests."""
    service = _Service(model, options, decoding)
    routes = [
        Route("/translate", service.translate, methods=["POST"]),
        Route("/detect", service.detect, methods=["POST"]),
        Route("/languages", service.languages, methods=["GET", "POST"]),
        Route("/health", _health),
        Route("/api/model", service.describe),
        Route("/api/generate", service.generate, methods=["POST"]),
        Route("/api/document", service.document, methods=["POST"]),
    ]
    routes += [Route(path, _page_file(*file)) for path, file in _PAGE_FILES.items()]
    middleware = [
        Middleware(Guard, options, host_names),
        Middleware(CORSMiddleware, options.origins, ["GET", "POST"], ["Content-Type"]),
    ]
    handlers = dict.fromkeys([HTTPException, XLMError, QueueFull, ClientDisconnect], _as_error)
    return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)


async def _as_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return error_response(error.status_code, error.detail)
    if isinstance(error, QueueFull):
        return error_response(429, "too many requests are waiting. Try again in a moment.")
    # A client's lone surrogate cannot be written as UTF-8.
    return error_response(400, str(error).encode(errors="replace").decode())


async def _health(request: Request) -> Response:
    return JSONResponse({"status": "ok"})


def _page_file(name: str, media_type: str) -> Endpoint:
    content = resources.files("xlm.serve").joinpath("page", name).read_bytes()

    async def endpoint(request: Request) -> Response:
        return Response(content, media_type=media_type)

    return endpoint


class _Service:
    def __init__(self, model: Model, options: ServeOptions, decoding: Mapping[str, Any]) -> None:
        self._model = model
        self._options = options
        self._decoding = dict(decoding)
        self._batched = Batcher(self._answer, options.max_queue)
        network = model.predicting_network(decoding.get("adapter"))
        self._tasks = network.by_name
        self._languages = network.languages
        self._tokenizer = network.tokenizer
        self._directions: list[tuple[str, str]] = []
        for task in self._tasks.values():
            if isinstance(task, TranslationLM) and not self._directions:
                self._directions = task.directions
        # A bad glossary or ensemble fails now, and the first user does not wait for the lexicon.
        model.dispatcher(**decoding)
        if self._directions:
            self._answer(_Key(*self._directions[0]), ["a"])

    def _answer(self, key: _Key, texts: list[str]) -> list[list[Output]]:
        if key.to:
            return self._model.translations(texts, **self._decoding | key._asdict())
        return self._model.dispatcher(**self._decoding)(texts)

    # LibreTranslate's protocol

    async def languages(self, request: Request) -> Response:
        rows = []
        for language in dict.fromkeys(name for pair in self._directions for name in pair):
            targets = [_code(target) for origin, target in self._directions if origin == language]
            rows.append({"code": _code(language), "name": _name(language), "targets": targets})
        return JSONResponse(rows)

    async def detect(self, request: Request) -> Response:
        texts = self._texts(await self._fields(request))
        probabilities = self._probabilities(" ".join(texts), self._languages.names)
        return JSONResponse([_detected(*item) for item in probabilities.items()])

    async def translate(self, request: Request) -> Response:
        fields = await self._fields(request)
        texts = self._texts(fields)
        target = self._language(fields, "target")
        is_auto = fields.get("source") == "auto"
        origin = None if is_auto else self._language(fields, "source", others=["auto"])
        form = fields.get("format") or "text"
        if form not in ("text", "html"):
            raise OptionError("format must be text or html.")
        samples = 1 + _alternatives(fields)

        pages = [HtmlPage(text) for text in texts] if form == "html" else None
        parts = [page.sources for page in pages] if pages else [[text] for text in texts]
        detected = []
        for sources in parts:
            detected.append((origin, 1.0) if origin else self._detect(" ".join(sources), target))
        origins = [language for language, _ in detected]

        translations = await self._translations(parts, origins, target, samples)
        results = []
        for index, by_sample in enumerate(translations):
            if pages:
                direction = (origins[index], target)
                results.append([pages[index].translated(t, direction).decode() for t in by_sample])
            else:
                results.append([text for (text,) in by_sample])

        columns: dict[str, list[Any]] = {"translatedText": [best for best, *_ in results]}
        if is_auto:
            columns["detectedLanguage"] = [_detected(*item) for item in detected]
        if samples > 1:
            columns["alternatives"] = [list(dict.fromkeys(result))[1:] for result in results]
        if isinstance(fields["q"], list):
            return JSONResponse(columns)
        return JSONResponse({name: column[0] for name, column in columns.items()})

    async def _translations(
        self, parts: list[list[str]], origins: Sequence[str], target: str, samples: int
    ) -> list[list[list[str]]]:
        """Return, for each text and each sample, the translations of the text's parts."""
        translations = [[sources] for sources in parts]  # of those in the target language already
        for origin in set(origins) - {target}:
            self._require_direction(origin, target)
            rows = [row for row, language in enumerate(origins) if language == origin]
            sources = [source for row in rows for source in parts[row]]
            outputs = iter(await self._batched(_Key(origin, target, samples), sources))
            for row in rows:
                by_part = [next(outputs) for _ in parts[row]]
                translations[row] = [[part[n].text for part in by_part] for n in range(samples)]
        return translations

    def _detect(self, text: str, target: str) -> tuple[str, float]:
        probabilities = self._probabilities(text, self._languages.names)
        origins = [origin for origin, language in self._directions if language == target]
        if probabilities[target] > _SURE or not origins:
            origins = list(probabilities)
        origin = max(origins, key=probabilities.__getitem__)
        return origin, probabilities[origin]

    def _probabilities(self, text: str, among: Sequence[str]) -> dict[str, float]:
        """Return each language's, the likeliest first."""
        scores = self._languages.log_likelihoods(self._tokenizer.encode(text), among)
        best = max(scores.values())
        odds = {name: math.exp(scores[name] - best) for name in scores}
        order = sorted(odds, key=odds.__getitem__, reverse=True)
        return {name: odds[name] / sum(odds.values()) for name in order}

    # For the page

    async def describe(self, request: Request) -> Response:
        return JSONResponse(
            {
                "tasks": list(self._tasks),
                "names": {_code(name): _name(name) for name in self._languages.names},
                "directions": [[_code(name) for name in pair] for pair in self._directions],
                "max_characters": self._options.max_characters,
            }
        )

    async def generate(self, request: Request) -> Response:
        """Answer with a row of `generate --format jsonl`."""
        fields = await self._fields(request)
        if not isinstance(fields.get("q"), str):
            raise DataError("q must be a string.")
        (text,) = self._texts(fields)
        key = _Key()
        if fields.get("target"):
            key = _Key(self._language(fields, "source"), self._language(fields, "target"))
            self._require_direction(key.lang, key.to)
        ((output, *_),) = await self._batched(key, [text])
        return JSONResponse(output.row())

    async def document(self, request: Request) -> Response:
        """The body is the file. The query has its `name`, and `source` and `target`."""
        fields = request.query_params
        name = fields.get("name") or "document"
        body = await self._body(request)
        document = await asyncio.to_thread(open_document, name, body)
        self._require_small(document.sources)
        asked = {"lang": self._language(fields, "source"), "to": self._language(fields, "target")}
        self._require_direction(*asked.values())
        direction = self._model.direction_of(
            document, **asked, adapter=self._decoding.get("adapter")
        )
        outputs = await self._batched(_Key(*direction), document.sources)
        texts = [output.text for (output,) in outputs]
        content = await asyncio.to_thread(document.translated, texts, direction)
        return Response(content, media_type="application/octet-stream")

    # Reading a request

    async def _body(self, request: Request) -> bytes:
        limit = _BYTES_A_CHARACTER * self._options.max_characters + _BYTES_BESIDE_TEXT
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise HTTPException(
                    413, f"the request has over {limit:,} bytes. Send less at once."
                )
        return bytes(body)

    async def _fields(self, request: Request) -> Fields:
        body = await self._body(request)
        content_type = request.headers.get("content-type", "")
        if "json" in content_type or body.startswith(b"{"):
            try:
                fields = json.loads(body)
            except (ValueError, RecursionError):
                raise DataError("the request is not valid JSON.") from None
            if not isinstance(fields, dict):
                raise DataError("the request must be a JSON object.")
            return fields
        if "multipart" not in content_type:
            # Starlette would read the unescaped text of `curl -d` as Latin-1.
            try:
                return {
                    **request.query_params,
                    **dict(parse_qsl(body.decode(), True, errors="strict")),
                }
            except UnicodeError:
                raise DataError("the form is not UTF-8.") from None

        async def replay() -> Message:
            return {"type": "http.request", "body": body}

        async with Request(request.scope, replay).form(
            max_files=0, max_part_size=len(body)
        ) as form:
            return {**request.query_params, **form}

    def _texts(self, fields: Fields) -> list[str]:
        texts = fields.get("q")
        if isinstance(texts, str):
            texts = [texts]
        if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
            raise DataError("q must be a string, or a list of strings.")
        self._require_small(texts)
        return [checked(text) for text in texts]

    def _require_small(self, texts: Sequence[str]) -> None:
        characters = sum(max(1, len(text)) for text in texts)
        if characters > self._options.max_characters:
            raise HTTPException(
                413,
                f"the text has {characters:,} characters, and this server takes "
                f"{self._options.max_characters:,} at once.",
            )

    def _language(self, fields: Fields, name: str, others: Sequence[str] = ()) -> str:
        code = fields.get(name)
        language = self._languages.nearest(code[:100]) if isinstance(code, str) else None
        if not language:
            codes = [*others, *map(_code, self._languages.names)]
            raise OptionError(f"{name} must be one of {listed(codes)}.")
        return language

    def _require_direction(self, origin: str | None, target: str | None) -> None:
        if (origin, target) not in self._directions:
            known = listed(" to ".join(map(_code, pair)) for pair in self._directions)
            raise OptionError(f"this model translates {known or 'nothing'}.")


def _alternatives(fields: Fields) -> int:
    count = str(fields.get("alternatives") or 0)
    if count not in map(str, range(_MOST_ALTERNATIVES + 1)):
        raise OptionError(f"alternatives must be a number from 0 to {_MOST_ALTERNATIVES}.")
    return int(count)


def _detected(language: str, probability: float) -> dict[str, Any]:
    return {"confidence": round(100 * probability, 1), "language": _code(language)}


def _code(language: str) -> str:
    """Clients expect BCP 47: `en` for `eng`, and `pt-BR` for `pt_BR`."""
    known = identify(language)
    return str(known) if known else language


def _name(language: str) -> str:
    known = identify(language)
    return known.display_name() if known else language
