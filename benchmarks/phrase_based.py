"""Train Thot, the phrase-based system of SIL's Machine, and translate with it.

    python -m venv thot-env && thot-env/bin/pip install 'sil-machine[thot]'
    thot-env/bin/python benchmarks/phrase_based.py SOURCES TARGETS FOLDER < INPUT > OUTPUT

It has its own environment, so this imports nothing of xlm. The settings are those of Machine's
own build job: HMM alignment of lower-cased words, tuned weights, and a unigram truecaser. Only the
tuning is shorter: it would translate a tenth of the corpus a hundred times, which takes hours.
"""

import math
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import machine
from machine.corpora import TextFileTextCorpus
from machine.tokenization import LatinWordDetokenizer, LatinWordTokenizer
from machine.translation import UnigramTruecaser
from machine.translation.thot import ThotSmtModel, ThotSmtModelTrainer, ThotWordAlignmentModelType
from machine.translation.thot.simplex_model_weight_tuner import SimplexModelWeightTuner

_TUNING_PAIRS = 100
_TUNING_SECONDS = 300


class BriefTuner(SimplexModelWeightTuner):
    """Tunes on a few pairs, and keeps the best weights that it has tried when its time is up."""

    _deadline = math.inf

    def _calculate_bleu(self, parameters: Any, sources: Any, targets: Any) -> float:
        """Return one less the BLEU, as the base class does."""
        self._deadline = min(self._deadline, time.monotonic() + _TUNING_SECONDS)
        if time.monotonic() > self._deadline:
            return 1.0
        step = math.ceil(len(sources) / _TUNING_PAIRS)
        return super()._calculate_bleu(parameters, sources[::step], targets[::step])


def main() -> None:
    sources, targets, folder = map(Path, sys.argv[1:])
    new_model = Path(machine.__file__).parent / "jobs/thot/thot-new-model"
    shutil.copytree(new_model, folder, dirs_exist_ok=True)
    config = folder / "smt.cfg"
    tokenizer = LatinWordTokenizer()
    corpus = TextFileTextCorpus(sources).align_rows(TextFileTextCorpus(targets))
    words = {
        "source_tokenizer": tokenizer,
        "target_tokenizer": tokenizer,
        "lowercase_source": True,
        "lowercase_target": True,
    }
    alignment = ThotWordAlignmentModelType.HMM
    with ThotSmtModelTrainer(alignment, corpus, config, **words) as trainer:
        trainer._model_weight_tuner = BriefTuner(alignment)
        trainer.train()
        trainer.save()
    truecaser = UnigramTruecaser()
    with truecaser.create_trainer(TextFileTextCorpus(targets).tokenize(tokenizer)) as trainer:
        trainer.train()

    detokenizer = LatinWordDetokenizer()
    model = ThotSmtModel(
        alignment, config, target_detokenizer=detokenizer, truecaser=truecaser, **words
    )
    with model:
        for line in sys.stdin:
            translation = model.translate(line.strip()).translation if line.strip() else ""
            # The truecaser knows nothing of a sentence's start.
            if line[:1].isupper():
                translation = translation[:1].upper() + translation[1:]
            print(translation)


if __name__ == "__main__":
    main()
