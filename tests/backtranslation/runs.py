"""Looking into a run: its batches, and the objectives that it has trained."""

import xlm
from tests.support import SPECK, metrics_of

MIXED = "translation+backtranslation"


class RecordingTrainer(xlm.Trainer):
    def __init__(self, **flags):
        super().__init__(**flags)
        self.batches = []

    def train_step(self, task, batches, factor):
        self.batches += batches
        return super().train_step(task, batches, factor)


def batches_of(**flags):
    """Train, and return the tokenizer and the batches of all updates."""
    trainer = RecordingTrainer(**SPECK | flags)
    trainer.fit()
    return trainer.network.tokenizer, trainer.batches


def prepared(**flags):
    """Return the trainer of a run that has read its data, and does not train."""
    trainer = xlm.Trainer(**SPECK | flags)
    trainer.close()
    return trainer


def trained_names(folder):
    """The names of the batches that a run has logged a loss for, such as denoising/en."""
    names = set()
    for row in metrics_of(folder):
        for key in row:
            if key.startswith("train/") and key.endswith("/loss") and key != "train/loss":
                names.add(key.removeprefix("train/").removesuffix("/loss"))
    return names


def objective_of(name):
    return name.partition("/")[0]


def assert_tagged(batches, tokenizer, objective):
    """Check that each row of this objective has one tag, and that no other row has any."""
    tag = tokenizer.controls["<synthetic>"]
    for batch in batches:
        tags_per_row = 1 if objective_of(batch.name) == objective else 0
        assert ((batch.tokens == tag).sum(1) == tags_per_row).all()
        assert not (batch.targets == tag).any()
