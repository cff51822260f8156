"""Translating text as people type it, and serving it, with models that were trained by default.

    python -m benchmarks.typed_text DATA --runs runs/low-resource

It needs two idle cores and 45 minutes. It shares its Madurese run with benchmarks.low_resource.
"""

import argparse
import asyncio
import csv
import json
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sacrebleu import corpus_chrf, sentence_chrf
from scipy.stats import spearmanr

import xlm
from benchmarks.lab import Lab, choose_rows

_WORD = re.compile(r"[^\W\d_]+")
_LINK = re.compile(r"https?://\S*|[@#]\w+")  # or a handle or hashtag; its parts are no words
_COMMON_WORDS = 200
_CLIENTS = 32
_SERVING_SECONDS = 60
# Each is put in place of a word of a test sentence.
_SPANS = (
    "https://example.org/a?b=1", "ana@example.org", "{name}", "%s", "47", "€30", "0800 11 11 11 11",
)  # fmt: skip


@dataclass(frozen=True)
class Corpus:
    languages: str
    stem: str  # of its files, with {} for the split

    def data(self, split: str) -> str:
        return f"{self.languages}={self.stem.format(split)}"

    def sides(self, split: str) -> tuple[list[str], list[str]]:
        path = Path(self.stem.format(split))
        with path.open(encoding="utf-8", newline="") as file:
            if path.suffix == ".csv":
                rows = [(row["ind_text"], row["tgt_text"]) for row in csv.DictReader(file)]
            else:
                rows = [line.rstrip("\n").split("\t")[:2] for line in file]
        return [" ".join(row[0].split()) for row in rows], [row[1] for row in rows]


def _corpora(lab: Lab) -> dict[str, Corpus]:
    return {
        "mad": Corpus("ind,mad", f"{lab.data}/nusawrites/kalimat-mt-mad.{{}}.csv"),
        "tatoeba": Corpus("en,de", f"{lab.data}/tatoeba-en-de/{{}}.tsv"),
    }


class Trial:
    def __init__(self, run: Path, corpus: Corpus, split: str, lines: int | None) -> None:
        self._run = run
        self._model = xlm.load(run)
        origin, target = corpus.languages.split(",")
        self._direction = {"lang": origin, "to": target}
        self._lexicon = self._model.tasks["translation"].lexicon(origin, target)
        sources, references = corpus.sides(split)
        self._sources = sources[:lines]
        self._references = references[:lines]
        self._rows = self._translate(self._sources, details=True)
        self._outputs = [row["text"] for row in self._rows]

    def _translate(self, texts: Sequence[str], **options: object) -> list:
        return self._model.translate(texts, **self._direction, **options)

    def ordinary(self) -> str:
        outputs = (self._outputs, self._translate(self._sources, as_is=True))
        ours, as_is = (corpus_chrf(texts, [self._references]).score for texts in outputs)
        return f"chrF {ours:.2f}; with --as-is {as_is:.2f}"

    def five_a_line(self) -> str:
        def joined(texts: Sequence[str]) -> list[str]:
            return [" ".join(texts[start : start + 5]) for start in range(0, len(texts), 5)]

        references = [joined(self._references)]
        together = corpus_chrf(self._translate(joined(self._sources)), references).score
        # Longer lines score higher by chance, so the ordinary outputs are joined alike.
        apart = corpus_chrf(joined(self._outputs), references).score
        return f"chrF {together:.2f}; one a line {apart:.2f}"

    def upper_cased(self) -> str:
        def chrf(texts: Sequence[str]) -> float:
            # Unlike `lower`, it makes ß and SS alike.
            references = [text.casefold() for text in self._references]
            return corpus_chrf([text.casefold() for text in texts], [references]).score

        outputs = self._translate([source.upper() for source in self._sources])
        return f"chrF {chrf(outputs):.2f}; in ordinary case {chrf(self._outputs):.2f}"

    def spans(self) -> str:
        texts = []
        wanted = []
        for index, source in enumerate(self._sources[: 50 * len(_SPANS)]):
            words = source.split()
            wanted.append(_SPANS[index % len(_SPANS)])
            words[len(words) // 2] = wanted[-1]
            texts.append(" ".join(words))
        kept = sum(map(str.__contains__, self._translate(texts), wanted))

        own = []
        for source, output in zip(self._sources, self._outputs, strict=True):
            own += [span in output for span in re.findall(r"https?://\S*\w|\b\d+\b", source)]
        calibration = self._model.tasks["translation"].calibration
        rewritten = calibration["-".join(self._direction.values())]["rewritten"]
        return (
            f"{kept} of {len(texts)} that were put in; {sum(own)} of the sources' own {len(own)} "
            f"links and numbers; the references rewrite {rewritten or 'no kind'}"
        )

    def _common_words(self) -> list[str]:
        counts = Counter(_WORD.findall(_LINK.sub(" ", " ".join(self._sources))))
        return [word for word, _ in counts.most_common() if word.islower()][:_COMMON_WORDS]

    def single_words(self) -> str:
        """A word is right if a third of the references of the sentences that have it have it."""
        words = self._common_words()
        pairs = []
        for source, reference in zip(self._sources, self._references, strict=True):
            pairs.append(
                (set(_WORD.findall(source)), f" {' '.join(_WORD.findall(reference.lower()))} ")
            )

        def is_right(word: str, output: str) -> bool:
            phrase = f" {' '.join(_WORD.findall(output.lower()))} "
            hits = [phrase in reference for source, reference in pairs if word in source]
            return 3 * sum(hits) >= len(hits)

        outputs = self._translate(words)
        loops = [text for text in outputs if len(set(text.split())) < len(text.split())]
        ours = sum(map(is_right, words, outputs))
        lexicons = sum(is_right(word, self._lexicon.word_for_word(word)) for word in words)
        return f"{ours} right, the lexicon {lexicons}; {len(loops)} loops"

    def glossary(self) -> str:
        """Each of some common words must become its own letters backwards, which no model would."""
        terms = {word: word[::-1] + "o" for word in self._common_words()[50:] if len(word) > 3}
        path = self._run.with_suffix(".glossary.tsv")
        path.write_text("".join(f"{word}\t{terms[word]}\n" for word in terms), "utf-8")
        found = []
        for source, output in zip(
            self._sources, self._translate(self._sources, glossary=path), strict=True
        ):
            words = re.findall(r"\w+", _LINK.sub(" ", source).lower())
            asked = Counter(word for word in words if word in terms)
            found += [output.lower().count(terms[word]) >= asked[word] for word in asked]
        return f"{sum(found)} of {len(found)}"

    def confidence(self) -> str:
        pairs = zip(self._outputs, self._references, strict=True)
        chrfs = [sentence_chrf(output, [reference]).score for output, reference in pairs]
        lengths = [len(self._model.tokenizer.encode(output)) + 1 for output in self._outputs]
        plain = [row["log_probability"] / n for row, n in zip(self._rows, lengths, strict=True)]
        ours = spearmanr([row["confidence"] for row in self._rows], chrfs).statistic
        return f"{ours:.3f}; the mean log-probability {spearmanr(plain, chrfs).statistic:.3f}"

    def serving(self) -> str:
        """`generate`'s speed is that of its chunks, without starting and loading."""
        dispatcher = self._model.dispatcher(**self._direction)
        start = time.perf_counter()
        for first in range(0, len(self._sources), 512):
            dispatcher(self._sources[first : first + 512])
        alone = len(self._sources) / (time.perf_counter() - start)

        command = [sys.executable, "-m", "xlm", "serve", str(self._run), "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as server:
            try:
                port = int(re.findall(r":(\d+) ", server.stderr.readline())[0])
                statuses, memory = asyncio.run(self._load(port, server.pid))
            finally:
                server.terminate()
        speed = statuses[200] / _SERVING_SECONDS
        return (
            f"{speed:.0f} lines/s, {speed / alone:.0%} of generate's {alone:.0f}; "
            f"{statuses.total() - statuses[200]} errors; MB every 10 s: {memory}"
        )

    async def _load(self, port: int, pid: int) -> tuple[Counter[int], list[int]]:
        """Each client sends one line at a time, and waits for its answer."""
        statuses: Counter[int] = Counter()
        fields = {"source": self._direction["lang"], "target": self._direction["to"]}
        end = time.perf_counter() + _SERVING_SECONDS

        async def client(index: int) -> None:
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            while time.perf_counter() < end:
                body = json.dumps(fields | {"q": self._sources[index % len(self._sources)]})
                head = (
                    "POST /translate HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
                )
                writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
                answer = (await reader.readuntil(b"\r\n\r\n")).decode()
                await reader.readexactly(int(re.findall(r"content-length: (\d+)", answer)[0]))
                if time.perf_counter() < end:
                    statuses[int(answer.split()[1])] += 1
                index += _CLIENTS
            writer.close()

        clients = asyncio.gather(*map(client, range(_CLIENTS)))
        memory = []
        for _ in range(_SERVING_SECONDS // 10):
            await asyncio.sleep(10)
            status = Path(f"/proc/{pid}/status").read_text("utf-8")
            memory.append(int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) // 1000)
        await clients
        return statuses, memory


MEASURES = (
    "ordinary", "five_a_line", "upper_cased", "spans", "single_words", "glossary", "confidence",
    "serving",
)  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="with nusawrites/ and tatoeba-en-de/")
    parser.add_argument("--split", choices=("valid", "test"), default="test")
    parser.add_argument("--lines", type=int, help="only this many of the split")
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=MEASURES)
    options, lab, corpora = choose_rows(parser, _corpora)
    for name, corpus in corpora.items():
        data = {"train": corpus.data("train"), "valid": corpus.data("valid")}
        run = lab.train(name, task="translation", **data, max_minutes=15)
        trial = Trial(run, corpus, options.split, options.lines)
        for measure in options.measures:
            print(f"| {name} | {measure} | {getattr(trial, measure)()} |", flush=True)


if __name__ == "__main__":
    main()
