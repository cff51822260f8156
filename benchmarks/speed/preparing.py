"""From a text file to the token cache, beside sentencepiece's own batch encoding."""

import shutil
import time

import sentencepiece

from benchmarks.command import ratios, row, spread, table
from benchmarks.speed.bench import CORPORA, Bench
from xlm.config import TrainOptions
from xlm.text.tokenizer import Tokenizer
from xlm.training.data import find_data, learn_tokenizer, prepare_data

_TYPES = 8000


def preparing(bench: Bench) -> None:
    table(
        "Preparing MB/s with a given vocabulary. xlm also checks, holds out, hashes and writes",
        ["Corpus", "xlm", "sentencepiece", "Ratio"],
    )
    path = bench.scratch / "corpus.txt"
    cache = bench.scratch / "new-cache"
    for corpus, files in CORPORA.items():
        options = TrainOptions.of(TrainOptions.convert(bench.flags(corpus, valid=None)))
        tokenizer = learn_tokenizer(options, find_data(options), _TYPES)
        processor = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.splitter.to_bytes())
        text = (bench.data / files[0]).read_bytes()
        options = TrainOptions(train=(str(path),), cache_dir=str(cache))
        ours = []
        theirs = []
        for _ in range(bench.rounds):
            megabytes = path.write_bytes(text) / 1e6
            unused = Tokenizer.from_state(tokenizer.to_state())  # it remembers no words yet
            began = time.perf_counter()
            prepare_data(options, find_data(options), unused)
            between = time.perf_counter()
            processor.encode(path.read_text("utf-8").split("\n"), num_threads=-1)
            theirs.append(megabytes / (time.perf_counter() - between))
            ours.append(megabytes / (between - began))
            shutil.rmtree(cache)
        row(corpus, spread(ours, ".1f"), spread(theirs, ".1f"), ratios(ours, theirs))
