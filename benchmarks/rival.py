"""A small encoder-decoder trained by eole, the successor of OpenNMT-py, for a given time.

python -m venv eole-env && eole-env/bin/pip install eole==0.6.4 aiohttp
"""

import json
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import sentencepiece

from xlm.metrics.translation import translation_scores

RATES = (0.001, 0.002, 0.004)
_PROBE_STEPS = 150  # eole has no budget in minutes, so a probe turns them into steps
_MODEL = {
    "architecture": "transformer",
    "layers": 3,
    "hidden_size": 128,
    "heads": 4,
    "transformer_ff": 512,
    "share_embeddings": True,
    "share_decoder_embeddings": True,
    "embeddings": {"word_vec_size": 128, "position_encoding_type": "SinusoidalInterleaved"},
}
_TRAINING = {
    "optim": "adamw",
    "adam_beta2": 0.98,
    "weight_decay": 0.01,
    "decay_method": "cosine",
    "param_init_method": "xavier_uniform",
    "max_grad_norm": 1,
    "label_smoothing": 0.1,
    "dropout": [0.2],
    "attention_dropout": [0.0],
    "batch_type": "tokens",
    "batch_size": 1024,
    "normalization": "tokens",
    "bucket_size": 8192,
    "num_workers": 0,
    "compute_dtype": "fp32",
    "self_attn_backend": "pytorch",
    "log_attention_entropy": False,
    "save_checkpoint_steps": 0,
}


def lines_of(path: Path) -> list[str]:
    return path.read_text("utf-8").removesuffix("\n").split("\n")


class Eole:
    def __init__(self, program: Path, folder: Path, train: Sequence[Path], types: int) -> None:
        self._program = program
        self._folder = folder
        folder.mkdir(exist_ok=True)
        sentencepiece.SentencePieceTrainer.train(
            input=[*map(str, train)],
            model_prefix=folder / "bpe",
            model_type="bpe",
            vocab_size=types,
            character_coverage=1.0,
            normalization_rule_name="identity",
            minloglevel=2,
        )
        self._bpe = sentencepiece.SentencePieceProcessor(str(folder / "bpe.model"))
        pieces = "".join(f"{self._bpe.id_to_piece(n)}\t1\n" for n in range(3, types))
        (folder / "vocabulary").write_text(pieces, "utf-8")
        source, target = train
        self._corpus = {"path_src": self._split(source), "path_tgt": self._split(target)}

    def _split(self, path: Path) -> str:
        rows = self._bpe.encode(lines_of(path), out_type=str)
        split = self._folder / f"{path.name}.pieces"
        split.write_text("".join(f"{' '.join(row)}\n" for row in rows), "utf-8")
        return str(split)

    def _run(self, command: str, **config: object) -> str:
        path = self._folder / f"{command}.yaml"
        path.write_text(json.dumps(config))
        words = [str(self._program), command, "-config", str(path)]
        finished = subprocess.run(words, capture_output=True, encoding="utf-8")
        if finished.returncode:
            sys.exit(finished.stderr)
        return finished.stdout + finished.stderr

    def train(self, name: str, rate: float, steps: int) -> float:
        """Train a model of this name, and return the seconds that its steps took."""
        schedule = {"learning_rate": rate, "train_steps": steps, "warmup_steps": steps // 10}
        log = self._run(
            "train",
            data={"corpus": self._corpus},
            src_vocab=str(self._folder / "vocabulary"),
            share_vocab=True,
            seed=1,
            report_every=steps,
            model=_MODEL,
            training=_TRAINING | schedule | {"model_path": str(self._folder / name)},
        )
        return float(re.findall(r"(\d+) sec;", log)[-1])

    def steps_in(self, minutes: float) -> int:
        return round(_PROBE_STEPS * 60 * minutes / self.train("probe", RATES[0], _PROBE_STEPS))

    def scores(self, name: str, source: Path, reference: Path) -> dict[str, float | str]:
        output = self._folder / f"{name}.{source.name}.out"
        self._run(
            "predict",
            model_path=str(self._folder / name),
            src=self._split(source),
            output=str(output),
            beam_size=5,
            batch_size=32,
            batch_type="sents",
            compute_dtype="fp32",
            self_attn_backend="pytorch",
        )
        written = [self._bpe.decode_pieces(line.split()) for line in lines_of(output)]
        return translation_scores(lines_of(source), written, lines_of(reference), ())
