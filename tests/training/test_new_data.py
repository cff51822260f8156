"""A resumed run is asked about new data as a new run would be, and never about its own."""

import pytest

import xlm
from tests.support import write

pytestmark = pytest.mark.filterwarnings("ignore:the TLM gain")


def table(name, repeats):
    rows = []
    for number in range(40):
        source = f"This is sentence {number}. " * repeats
        target = f"Das ist Satz {number}. " * repeats
        rows.append(f"{source}\t{target}\n")
    return "en,de=" + write(name, "".join(rows))


def resume(**flags):
    trainer = xlm.Trainer(re_training="checkpoints", device="cpu", **flags)
    trainer.close()
    return trainer


@pytest.fixture
def pause(train):
    def run(*specs, **flags):
        train(task="translation", train=list(specs), max_update=2, stop_after=1, **flags)

    return run


def test_new_pairs_that_are_too_long_are_asked_about(pause):
    specs = [table("short.tsv", 1), table("long.tsv", 100)]
    pause(specs[0])
    with pytest.raises(xlm.DataError, match=r"too long.*--src-maxlen 256.*--init"):
        resume(train=specs)
    assert resume(train=specs, src_maxlen=256, tgt_maxlen=256).progress.update == 1


def test_pairs_that_the_run_has_been_dropping_are_not_asked_about(pause):
    specs = [table("short.tsv", 1), table("long.tsv", 100)]
    pause(*specs, src_maxlen=64, tgt_maxlen=64)
    english = write("more.en", "".join(f"It rained on day {day}.\n" for day in range(40)))
    german = write("more.de", "".join(f"Es regnete am Tag {day}.\n" for day in range(40)))
    assert resume(train=[*specs, f"en,de={english},{german}"]).progress.update == 1


def test_new_text_that_the_task_does_not_read_is_asked_about(pause):
    pairs = table("short.tsv", 1)
    text = "en=" + write("news.txt", "".join(f"It rained on day {day}.\n" for day in range(40)))
    pause(pairs)
    with pytest.raises(xlm.DataError, match=r"does not read .*news\.txt"):
        resume(train=[pairs, text])
