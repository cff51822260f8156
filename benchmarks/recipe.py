"""Train the `multi30k` recipe, and score its English→German translations by two protocols.

    pip install -e '.[bench]'
    python benchmarks/recipe.py DATA/multi30k runs/multi30k [--split test_2016_flickr]

The folder holds train.{en,de}, val.{en,de}, and SPLIT.{en,de,tok.de}.
A finished run is only scored.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from sacrebleu import BLEU, CHRF
from sacremoses import MosesPunctNormalizer, MosesTokenizer

import xlm


def as_published(lines: list[str]) -> list[str]:
    """What Multi30k's own script does to make its `tok` files."""
    normalise = MosesPunctNormalizer("de").normalize
    tokenizer = MosesTokenizer("de")
    return [tokenizer.tokenize(normalise(line.lower()), return_str=True) for line in lines]


def published_bleu(written: list[str], tokenised: list[str]) -> float:
    metric = BLEU(lowercase=True, tokenize="none", force=True)
    return metric.corpus_score(as_published(written), [tokenised]).score


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--split", default="val", help="(default: val)")
    options = parser.parse_args()
    source, raw, tokenised = (
        (options.data / f"{options.split}.{suffix}").read_text("utf-8").splitlines()
        for suffix in ("en", "de", "tok.de")
    )
    train = [options.data / "train.en", options.data / "train.de"]
    valid = [options.data / "val.en", options.data / "val.de"]
    command = [sys.executable, "-m", "xlm", "train", "--preset", "multi30k", "--train", *train]
    command += ["--valid", *valid, "--savedir", options.run, "--re-training", "auto"]
    subprocess.run(command, check=True)
    written = xlm.load(options.run).translate(source, to="de")
    for metric in (BLEU(), CHRF()):
        print(metric.corpus_score(written, [raw]), metric.get_signature())
    print(f"Lower-cased and tokenised BLEU = {published_bleu(written, tokenised):.2f}")
    agreeing = sum(map(str.__eq__, as_published(raw), tokenised))
    print(f"This tokenisation gives {agreeing:,} of the {len(raw):,} published references.")


if __name__ == "__main__":
    main()
