import pytest

import xlm
from tests.backtranslation.cipher import plain_texts
from tests.distributed.launching import train_together
from tests.distributed.test_distributed import EXACT, assert_alike


@pytest.mark.slow
def test_two_processes_follow_the_recipe_as_one_does():
    flags = EXACT | {"preset": "unsupervised", "train": plain_texts(100), "show_samples": 0}
    train_together(2, [flags | {"savedir": "two"}])
    xlm.train(**flags, savedir="one")
    assert_alike("two", "one")
