"""An output that cannot be written, or that would destroy data, is refused before any work."""

import shutil
from pathlib import Path

import pytest

from tests.support import snapshot, write


@pytest.fixture(scope="module")
def project(tmp_path_factory, train, pairs):
    """A folder with aligned files, and a translator that was trained on them."""
    folder = tmp_path_factory.mktemp("project")
    splits = {"train": pairs[:180], "dev": pairs[180:190], "test": pairs[190:]}
    for split, rows in splits.items():
        write(folder / f"{split}.en", "".join(f"{en}\n" for en, _ in rows))
        write(folder / f"{split}.de", "".join(f"{de}\n" for _, de in rows))
    train(
        task="translation",
        train=[folder / "train.en", folder / "train.de"],
        valid=[folder / "dev.en", folder / "dev.de"],
        savedir=folder / "run",
        max_update=1,
    )
    return folder


@pytest.fixture
def no_model(monkeypatch):
    monkeypatch.setattr("xlm.model.load", lambda *_, **__: pytest.fail("the work has begun"))


def translate(cli, project, source, output):
    flags = ["--input", source, "--output", output, "--to", "de", "--max-new-tokens", 2]
    return cli("generate", "--checkpoint", project / "run", *flags)


@pytest.mark.parametrize(
    "command",
    [
        "generate --checkpoint run --input dev.en --output dev.de",
        "generate --checkpoint run --prompt a --output train.en",
        "generate --checkpoint run/checkpoint_best.pt --input test.en --output run/../train.de",
        "score run --input test.en --output dev.de",
        "embed run --input test.en --output link.npy",
        "mine run --data en=test.en de=test.de --output train.de",
        "align run --data test.en test.de --output dev.en",
        "report run --output link.html",
    ],
)
@pytest.mark.parametrize("has_moved", [False, True])
def test_the_models_data_is_not_replaced(project, cli, monkeypatch, no_model, command, has_moved):
    folder = Path(shutil.copytree(project, "moved")).absolute() if has_moved else project
    monkeypatch.chdir(folder)
    for link in map(Path, ["link.npy", "link.html"]):
        if not link.is_symlink():
            link.unlink(missing_ok=True)
            link.symlink_to("dev.de")
    before = snapshot(".")
    status, _, message = cli(*command.split())
    assert status == 2 and "trained or validated on" in message
    assert snapshot(".") == before


@pytest.mark.parametrize(
    ("source", "reference"),
    [
        ("news.en", "news.de"),
        ("news.en.txt", "news.pt-BR.txt"),
        ("news.de-en.en", "news.de-en.de"),
        ("news_en.txt", "news_de.txt"),
        ("news.src", "news.tgt"),
        ("en/news.txt", "de/news.txt"),
        ("eng_Latn.devtest", "arb_Arab.devtest"),
    ],
)
def test_the_other_side_of_the_input_is_not_replaced(project, cli, no_model, source, reference):
    write(source, "A dog.\nA cat.\n")
    write(reference, "Ein Hund.\nEine Katze.\n")
    Path("link").symlink_to(reference)
    for output in (reference, Path(reference).absolute(), "link"):
        status, _, message = translate(cli, project, source, output)
        assert status == 2 and "the other side" in message


@pytest.mark.parametrize("output", ["news.de", "news.hyp", "out.de"])
def test_an_earlier_output_is_replaced(project, cli, output):
    write("news.en", "A dog.\nA cat.\n")
    for _ in range(2):
        assert translate(cli, project, "news.en", output)[0] == 0


def test_an_output_that_a_person_has_corrected_is_a_reference(project, cli):
    translate(cli, project, write("news.en", "A dog.\n"), "news.de")
    write("news.de", "Ein Hund.\n")
    assert translate(cli, project, "news.en", "news.de")[0] == 2


@pytest.mark.parametrize(
    "command",
    [
        "mine RUN --data en=a.txt de=b.txt",
        "align RUN --data en,de=a.txt,b.txt",
        "embed RUN --input a.txt",
        "score RUN --input a.txt",
        "generate --checkpoint RUN --input a.txt",
    ],
)
@pytest.mark.parametrize("output", ["folder.npy", "a.txt/out.npy", "dangling/out.npy"])
def test_an_output_that_cannot_be_written_fails_first(project, cli, no_model, command, output):
    write("a.txt", "A dog.\n")
    write("b.txt", "Ein Hund.\n")
    Path("folder.npy").mkdir()
    Path("dangling").symlink_to("unmounted/disk")
    words = [project / "run" if word == "RUN" else word for word in command.split()]
    status, _, message = cli(*words, "--output", output)
    assert status == 2 and output in message


def test_a_linked_output_stays_a_link(project, cli):
    target = Path(write("elsewhere/out.txt", "an\nearlier\noutput\n"))
    target.chmod(0o640)
    Path("link.txt").symlink_to(target)
    assert translate(cli, project, write("a.txt", "A dog.\n"), "link.txt")[0] == 0
    assert Path("link.txt").is_symlink() and target.read_text().count("\n") == 1
    assert target.stat().st_mode & 0o777 == 0o640


def test_mine_refuses_a_huge_line_before_it_opens_the_model(project, cli, no_model):
    data = [f"en={write('a.txt', 'word ' * 300_000)}", f"de={write('b.txt', 'Ein Hund.')}"]
    status, _, message = cli("mine", project / "run", "--data", *data, "--output", "new/out.tsv")
    assert status == 2 and "1,000,000" in message
    assert not Path("new").exists()
