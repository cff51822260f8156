"""A causal model of 2,000 Czech captions, trained for five minutes, beside the xz compressor.

python -m benchmarks.small_text DATA --runs runs/small-text
"""

import argparse
import lzma
from pathlib import Path

from benchmarks.lab import Lab


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="with multi30k/")
    parser.add_argument("--runs", type=Path, required=True, help="folder for the run")
    options = parser.parse_args()
    options.runs.mkdir(parents=True, exist_ok=True)
    lab = Lab(options.data, options.runs)

    train = lab.head(lab.data / "multi30k/train.cs", 2000)
    valid = lab.data / "multi30k/val.cs"
    run = lab.train("czech", train=f"cs={train}", valid=f"cs={valid}", max_minutes=5)
    bits = lab.evaluate(run, data=f"cs={valid}")["causal/cs/bits_per_byte"]
    known = train.read_bytes()
    new = valid.read_bytes()
    floor = 8 * (len(lzma.compress(known + new)) - len(lzma.compress(known))) / len(new)
    print(f"{bits:.3f} bits per byte; xz takes {floor:.3f}")


if __name__ == "__main__":
    main()
