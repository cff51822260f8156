"""The TLM gain, where some validation pairs are too long for one row."""

import xlm
from tests.support import SPECK, write


def pairs(numbers):
    return [f"This is sentence {number}.\tDas ist Satz {number}.\n" for number in numbers]


def test_the_gain_can_choose_the_checkpoint_though_the_first_pair_is_too_long():
    long_pair = f"{'This is a sentence. ' * 30}\t{'Das ist ein Satz. ' * 30}\n"
    train = write("train.tsv", "".join(pairs(range(60))))
    valid = write("valid.tsv", "".join([long_pair, *pairs(range(60, 120))]))
    trainer = xlm.Trainer(
        **SPECK,
        task="translation",
        train=f"en,de={train}",
        valid=f"en,de={valid}",
        src_maxlen=32,
        tgt_maxlen=32,
        best_metric="valid/tlm/en-de/gain",
    )
    trainer.close()
    assert trainer.options.best_score_name == "valid/tlm/en-de/gain"
