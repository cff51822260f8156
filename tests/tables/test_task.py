import json
import logging
from pathlib import Path

import numpy as np
import pytest
import torch

import xlm
from tests.huggingface.published import open_folder
from tests.support import (
    SPECK,
    jsonl,
    metrics_of,
    options_of,
    randomised,
    run_script,
    same_weights,
    state_of,
    write,
)
from tests.tables.examples import CITIES, events, sample, steady_or_varying
from xlm.tables.batches import TableTensors, stack_tables
from xlm.tables.cached import TableIds
from xlm.tasks.batch import NO_TARGET
from xlm.training.trainer import Trainer

SMALL = SPECK | {"task": "table", "bptt_len": 96, "table_layers": 1}
QUESTION = "Which river runs through lyon?"
# Vectors have entries of about 1. Summing float32 in another order, as padding does, moves them by
# about 1e-6, and any real leak by over 1e-2.
ROUNDING = 1e-4


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    return "en=" + sample(tmp_path_factory.mktemp("tables") / "tables.jsonl")


@pytest.fixture(scope="module")
def namer(tmp_path_factory):
    flags = {"embed_dim": 32, "hidden_dim": 64, "layers": 2, "dropout": 0, "max_update": 200}
    folder = tmp_path_factory.mktemp("namer")
    data = "en=" + events(folder / "events.jsonl", 400, seed=0)
    return xlm.train(**SMALL | flags, train=data, savedir=folder, show_samples=1)


@pytest.fixture(scope="module", params=[(1, "llama"), (3, "llama"), (3, "bert")], ids=str)
def model(request, tmp_path_factory, tables):
    """With random weights, so that every input shows in every output."""
    rows, architecture = request.param
    flags = {"table_rows": rows, "architecture": architecture, "bptt_len": 160, "max_update": 1}
    model = xlm.train(**SMALL | flags, train=tables, savedir=tmp_path_factory.mktemp("table"))
    randomised(model.tasks["table"])
    return model


def sides_of(task, *tables):
    encode = task.tokenizer.encode
    ids = []
    for table in tables:
        rows = table["rows"][: task.options.table_rows]
        table_ids = TableIds(
            context=encode(QUESTION),
            names=list(map(encode, table["header"])),
            numeric=[name == "people" for name in table["header"]],
            rows=[list(map(encode, row)) for row in rows],
        )
        ids.append(table_ids)
    return stack_tables(ids, task.token_budget, task.tokenizer.pad_id)


def loss_kinds(rows):
    return ["context", "column", "cell"] if rows > 1 else ["context", "column"]


def test_a_row_is_the_context_and_then_each_column(model):
    task = model.tasks["table"]
    table = {"header": ["who", "people"], "rows": [["dog", "7"]]}
    batch = task.layout.linearize(sides_of(task, table), torch.tensor([[True, False]]), "en")
    tokens = [task.tokenizer.tokens[token] for token in batch.tokens[0, 0]]
    masks = "<mask>" * task.options.table_name_len
    assert "".join(tokens).replace("▁", " ") == (
        f"<eos> {QUESTION}<eos>{masks}<|><mask><|> dog<sep> people<|><number><|> 7<eos>"
    )
    is_in_row = batch.added[..., 0] >= 0 if batch.segments is None else batch.segments == 1
    assert torch.equal(is_in_row[0, 0], torch.arange(len(tokens)) >= tokens.index("<mask>"))
    target_ids = batch.header_targets[batch.header_targets != NO_TARGET]
    targets = "".join(task.tokenizer.tokens[token] for token in target_ids)
    assert targets.replace("<eos>", "") == "▁who<text>"


def test_reordering_rows_changes_no_vector(model):
    for rows in (CITIES["rows"], CITIES["rows"][:3]):
        first = model.encode_table(QUESTION, CITIES | {"rows": rows})
        second = model.encode_table(QUESTION, CITIES | {"rows": rows[::-1]})
        assert np.array_equal(first.columns, second.columns)
    assert first.columns.shape == (4, 16)
    assert first.tokens.shape == (len(model.tokenizer.encode(QUESTION)), 16)
    assert not np.allclose(first.columns, model.encode_table("Oslo?", CITIES).columns, atol=0.01)


@torch.no_grad()
def test_attention_across_rows_has_no_positions(model):
    task = model.tasks["table"]
    every_column = torch.ones(1, 4, dtype=torch.bool)

    def column_vectors(sides):
        batch = task.layout.linearize(sides, is_hidden=~every_column, language="en")
        return task.pool(batch).columns(every_column)

    sides = sides_of(task, CITIES)
    rotated = sides._replace(values=sides.values.roll(1, 1))
    np.testing.assert_allclose(column_vectors(sides), column_vectors(rotated), atol=ROUNDING)


def test_padding_rows_and_columns_changes_no_vector(model):
    small = {"header": ["a", "b"], "rows": [["Oslo", "1"], ["Lyon", ""]]}
    alone = model.encode_table("Oslo?", small)
    beside = model.encode_table([QUESTION, "Oslo?", ""], [CITIES, small, CITIES])
    np.testing.assert_allclose(alone.columns, beside[1].columns, atol=ROUNDING)
    np.testing.assert_allclose(alone.tokens, beside[1].tokens, atol=ROUNDING)
    assert beside[2].tokens.shape == (0, 16)


def test_a_hidden_header_leaks_through_no_row(model):
    task = model.tasks["table"]
    is_hidden = torch.tensor([[False, False, True, False]])
    renamed = CITIES | {"header": ["city", "country", "a far longer name, of a text", "river"]}
    first = task.layout.linearize(sides_of(task, CITIES), is_hidden, "en")
    second = task.layout.linearize(sides_of(task, renamed), is_hidden, "en")
    for name in ("tokens", "prefix", "segments", "added", "spans"):
        torch.testing.assert_close(getattr(first, name), getattr(second, name))
    assert not torch.equal(first.header_targets, second.header_targets)


@torch.no_grad()
def test_rows_are_masked_alike_and_losses_add_up_over_micro_batches(model):
    task = model.tasks["table"]
    narrow = {"header": ["", "a", "b", "b"], "rows": [list("wxyz")]}
    wide = {"header": list("abcdefghij"), "rows": [list("1234567890")] * 3}
    rng = torch.Generator().manual_seed(0)
    (batch,) = task.batches(sides_of(task, CITIES, narrow, wide), ["en"], rng)
    assert batch.is_hidden.sum(1).tolist() == [1, 1, 2]
    assert batch.is_hidden[1, 1]  # The other names are blank or repeated.
    assert (batch.tokens[2] == batch.tokens[2, 0]).all()
    whole = task.losses(batch)
    parts = [task.losses(part) for part in batch.split(1)]
    kinds = loss_kinds(task.options.table_rows)
    assert list(whole) == [f"table_{kind}/en" for kind in kinds]
    for name, loss in whole.items():
        assert loss.count == sum(part[name].count for part in parts) > 0
        torch.testing.assert_close(loss.total, sum(part[name].total for part in parts))


def test_the_module_gives_what_encode_table_does_with_gradients(model):
    task = model.tasks["table"]
    small = {"header": ["a"], "rows": [["Oslo"]]}
    tensors = task([CITIES | {"context": QUESTION}, small])
    arrays = model.encode_table([QUESTION, ""], [CITIES, small])
    for ours, theirs in zip(tensors, arrays, strict=True):
        np.testing.assert_allclose(ours.columns.detach(), theirs.columns, atol=ROUNDING)
        np.testing.assert_allclose(ours.tokens.detach(), theirs.tokens, atol=ROUNDING)
        assert (ours.pieces, ours.names, ours.rows) == (theirs.pieces, theirs.names, theirs.rows)

    weights = [next(task.transformer.blocks.parameters())]
    if task.across_rows:
        weights.append(next(task.across_rows.parameters()))
    gradients = torch.autograd.grad(tensors[0].columns[0] @ tensors[0].tokens[0], weights)
    assert all(gradient.any() for gradient in gradients)
    for no_list_of_tables in (CITIES, [], torch.ones(1, 3, dtype=torch.long)):
        with pytest.raises(xlm.DataError, match="takes a list"):
            task(no_list_of_tables)


@pytest.mark.parametrize("rows", [1, 3])
def test_it_learns_in_a_hand_written_loop(rows):
    tables = [
        {"header": ["year", "city"], "rows": [["1990", "Oslo"], ["", "Lyon"]]},
        {"context": "a b", "header": ["river"], "rows": [["Rhone"]]},
        {"header": [""] * 50, "rows": []},
    ]
    tokenizer = xlm.Tokenizer.learn(["year city river 1990 Oslo Lyon Rhone a b"], kind="word")
    torch.manual_seed(0)
    sizes = {"embed_dim": 16, "hidden_dim": 32, "layers": 1, "heads": 2, "table_layers": 1}
    task = xlm.TableLM(tokenizer, **sizes, bptt_len=32, table_rows=rows, dropout=0)

    @torch.no_grad()
    def loss_for(seed):
        return float(task.loss(tables, rng=torch.Generator().manual_seed(seed)))

    before = loss_for(0)
    optimizer = torch.optim.AdamW(task.parameters(), lr=0.02)
    assert before == loss_for(0) != loss_for(1)
    for _ in range(40):
        task.loss(tables).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert loss_for(0) < before / 3


@pytest.mark.slow
def test_only_several_rows_solve_a_task_that_needs_them():
    flags = {"train": jsonl("a.jsonl", steady_or_varying(400, 0)), "tokenizer": "word"}
    flags |= {"valid": jsonl("b.jsonl", steady_or_varying(200, 1)), "bptt_len": 32, "dropout": 0}
    flags |= {"embed_dim": 32, "hidden_dim": 64, "batch_tokens": None, "batch_size": 50}
    flags["train_on_all"] = True  # There are so few such tables that most are in both files.
    unseen = steady_or_varying(100, 2)
    gold_names = np.array([table["header"][0] for table in unseen])
    accuracy = {}
    for rows in (1, 3):
        model = xlm.train(**SMALL | flags, table_rows=rows, max_update=200, savedir=str(rows))
        names = model.generate([table | {"header": ["<mask>"]} for table in unseen])
        accuracy[rows] = np.mean(gold_names == names)
    assert accuracy[1] < 0.65
    assert accuracy[3] > 0.95
    last = metrics_of("3")[-1]
    assert last["valid/table_column/und/name_accuracy"] > 0.95
    assert last["valid/table_cell/und/accuracy"] > 0.95


def test_each_pass_draws_other_rows_and_validation_the_same():
    rows = [[f"a{number}", ""] for number in range(50)]
    rows[7][1] = "b7"
    path = jsonl("a.jsonl", [{"header": ["a", "b"], "rows": rows}])
    loader = Trainer(**SMALL, train=path, valid=path).loader

    def drawn_cells(feeds, column):
        ((task, feed),) = feeds
        cells = set()
        for index in range(8):
            values = TableTensors(*feed.sides(index)).values
            cells.add(task.tokenizer.decode(values[0, 0, column]))
        return cells

    assert len(drawn_cells(loader.train, 0)) > 1
    assert len(drawn_cells(loader.valid, 0)) == 1
    assert drawn_cells(loader.train, 1) == drawn_cells(loader.valid, 1) == {"b7"}


@pytest.mark.parametrize("rows", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_resuming_is_exact(tables, rows):
    flags = SMALL | {
        "train": tables,
        "table_rows": rows,
        "max_epoch": 2,
        "batch_tokens": 1024 * rows,
    }
    xlm.train(**flags, savedir="whole")
    xlm.train(**flags, stop_after=state_of("whole")["iteration"] * 3 // 4)
    if rows == 1:
        xlm.train(re_training="checkpoints", device="cpu")
    else:
        result = run_script("train.py", "--re-training", "checkpoints", "--device", "cpu")
        assert result.returncode == 0, result.stderr
    assert same_weights("whole", "checkpoints")
    assert metrics_of("whole") == metrics_of("checkpoints")
    for kind in loss_kinds(rows):
        for part in ("train", "valid"):
            assert f"{part}/table_{kind}/en/loss" in metrics_of("whole")[-1]


@pytest.mark.parametrize("base", ["ours", "bert", "xlm-roberta"])
@pytest.mark.parametrize("adapter", [(), "mine"])
def test_it_starts_from_any_masked_model(base, adapter, models, published, tables):
    init = str(models["masked"].path) if base == "ours" else published(base)
    flags = {"task": "table", "train": tables, "table_rows": 2, "table_layers": 1, "device": "cpu"}
    model = xlm.train(**flags, init=init, adapter=adapter, max_update=2, batch_size=4, bptt_len=96)
    expected = model.encode_table(QUESTION, CITIES).columns
    if adapter:
        model.export("mine.adapter", as_="adapter")
        base_model = xlm.load(init, device="cpu")
        encoded = base_model.encode_table(QUESTION, CITIES, adapter="mine.adapter")
        np.testing.assert_allclose(encoded.columns, expected, atol=ROUNDING)
    else:
        assert open_folder(model.export("encoder"))[0].config.vocab_size == len(model.tokenizer)
    assert model.generate(CITIES | {"header": ["city", "", "people", "river"]})


def test_a_table_model_goes_on_with_its_own_settings(model, tables):
    flags = {"init": str(model.path), "train": tables, "max_update": 1, "lr": 1e-9}
    before = state_of(model.path)
    after = state_of(xlm.train(**flags, device="cpu").path)
    assert after["args"]["table_rows"] == before["args"]["table_rows"]
    torch.testing.assert_close(after["weights"], before["weights"])
    xlm.train(**flags, table_rows=2, table_cell_len=5, device="cpu")


@pytest.mark.slow
def test_it_mixes_with_plain_text_and_has_a_sample(caplog):
    caplog.set_level(logging.INFO, "xlm")
    model = xlm.train(**SMALL | {"task": "masked+table", "max_update": 6, "valid_pairs": 0})
    assert "lines and 2,450 tables" in caplog.text
    assert "<mask>" not in model.generate("The <mask> sleeps.")
    assert "{" not in model.generate({"header": ["<mask>"], "rows": [["past"]]})


def test_a_csv_gets_its_names(namer, cli):
    rows = "1960;past;3.50\r\n1964;future;3.50\r\n1968;past;3.50\r\n"
    path = write("events.csv", f"\ufeffWhy?\r\n<mask>;;price\r\n{rows}")
    command = ("generate", "--checkpoint", namer.path, "--input", path)
    status, text, notes = cli(*command)
    assert (status, text) == (0, f"Why?\r\nyear;tense;price\r\n{rows}")
    assert "line 2 is taken as the header" in notes
    assert "Column 2: 'tense'" in notes
    assert cli(*command, "--output", "named.csv")[0] == 0
    assert Path("named.csv").read_bytes() == f"\ufeff{text}".encode()
    row = json.loads(cli(*command, "--format", "jsonl", "--candidates", 2)[1])
    assert (row["header"], row["columns"]) == (["year", "tense", "price"], [0, 1])
    assert list(map(len, row["candidates"])) == [2, 2]
    assert "every column has a name" in cli(*command[:-1], "named.csv")[2]
    assert "would replace the input" in cli(*command, "--output", path)[2]


def test_tables_in_json_get_a_line_each(namer, cli):
    twice = {"header": ["tense", ""], "rows": [["past", "past"]]}
    lines = [json.dumps({"header": [""], "rows": [["future"]]}), "", json.dumps(twice)]
    command = ("generate", "--checkpoint", namer.path, "--input")
    first, blank, second = cli(*command, write("a.jsonl", "\n".join(lines)))[1].splitlines()
    assert (first, blank) == ("tense", "")
    assert second not in ("tense", "")
    status, _, error = cli(*command, write("b.jsonl", lines[0] + '\n{"header": 1}'))
    assert status == 2
    assert "input line 2: the table has no list" in error


def test_embed_writes_what_encode_table_gives(namer, cli):
    tables = [CITIES | {"context": QUESTION}, {"context": "b", "header": ["x"], "rows": [["1"]]}]
    expected = namer.encode_table([QUESTION, "b"], tables)
    embed = ("embed", namer.path, "--input")
    for output in ("all.npz", "columns.npy"):
        assert cli(*embed, jsonl("a.jsonl", tables), "--output", output)[0] == 0
    with np.load("all.npz") as arrays:
        assert arrays["names"].tolist() == [*CITIES["header"], "x"]
        assert arrays["pieces"].tolist() == [*expected[0].pieces, *expected[1].pieces]
        assert np.array_equal(np.load("columns.npy"), arrays["columns"])
        for number, table in enumerate(expected):
            assert np.allclose(arrays["tokens"][arrays["token_tables"] == number], table.tokens)
            assert np.allclose(arrays["columns"][arrays["column_tables"] == number], table.columns)

    lines = ["\t".join(row) + "\n" for row in [CITIES["header"], *CITIES["rows"]]]
    path = write("a.tsv", "".join(lines))
    assert cli(*embed, path, "--output", "b.npy", "--context", QUESTION)[0] == 0
    np.testing.assert_allclose(np.load("b.npy"), expected[0].columns, atol=ROUNDING)
    assert np.array_equal(np.load("b.npy"), namer.encode_table(QUESTION, path).columns)


def test_encode_table_says_which_header_it_took_and_can_be_told(namer):
    path = write("a.csv", "词,,\n水,water,noun\n吃,eat,verb\n".encode("gbk"))
    with pytest.warns(xlm.XLMWarning, match="line 2 is taken as the header"):
        assert namer.encode_table("x", path, encoding="gbk").names == ("水", "water", "noun")
    assert namer.encode_table("x", path, encoding="gbk", header_line=1).names == ("词", "", "")


def test_a_script_that_the_vocabulary_lacks_is_warned_of(tables):
    model = xlm.train(**SMALL, train=tables, tokenizer="word", max_update=1)
    table = {"header": ["<mask>"], "rows": [["ภูเก็ต"]]}
    for use in (model.generate, lambda table: model.encode_table("", table)):
        with pytest.warns(xlm.XLMWarning, match="unknown to the vocabulary"):
            use(table)


def test_evaluate_and_check_read_tables(namer, cli):
    scores = namer.evaluate(events("other.jsonl", 50, seed=1), metrics=["name_accuracy"])
    assert list(scores) == ["table_column/en/name_accuracy"]
    assert scores["table_column/en/name_accuracy"] > 0.9
    assert json.loads(cli("check", "other.jsonl", "--json")[1])["check/und/lines"] == 50
    assert json.loads((namer.path.parent / "samples.json").read_text())["samples"][0]["output"]


@pytest.mark.slow
def test_a_long_table_and_a_wide_one(namer, caplog):
    caplog.set_level(logging.INFO, "xlm")
    rows = [[str(n % 1001), "past"] for n in range(100_000)]
    rows[77_777] = ["1234", "future"]
    long = write("long.csv", "year,tense\n" + "".join(f"{a},{b}\n" for a, b in rows))
    wide = {"header": [f"c{n}" for n in range(500)], "rows": [["past"] * 500] * 2}
    data = [
        long,
        jsonl("a.jsonl", [wide, {"header": ["a", "b"], "rows": [["a" * 999, ""]] * 1100}]),
    ]
    xlm.train(**SMALL, train=data, max_update=2, tokenizer="word")
    assert "und: 3 tables" in caplog.text
    assert "504 columns; dropped 485 column(s) that do not fit" in caplog.text

    assert namer.encode_table("What was in 1234?", long).rows[0][0] == "1234"
    encoded = namer.encode_table(QUESTION, wide)
    assert len(encoded.columns) == len(encoded.names) == 500
    wide["header"][499] = "<mask>"
    assert namer.generate(wide)
    assert len(set(namer.generate(wide | {"header": [""] * 100, "rows": []}).split("\t"))) == 100


def test_mistakes_are_explained(namer, models, tables, corpus):
    for flags, message in [
        ({"train": write("a.txt", "one\ntwo\n")}, "needs tables"),
        ({"train": corpus}, "needs tables"),
        (
            {"train": jsonl("a.jsonl", [{"header": ["", "<mask>"], "rows": [["a"]]}])},
            "no column .* has a name",
        ),
        ({"bptt_len": 32, "table_cell_len": 20}, "no room for a context and a column"),
        ({"table_cell_len": 2, "table_name_len": 3}, "is above --table-cell-len"),
        ({"task": "masked"}, "--table-layers is for --task table"),
    ]:
        with pytest.raises(xlm.XLMError, match=message):
            xlm.train(**SMALL | {"train": tables} | flags)
    for attempt, message in [
        (lambda: models["masked"].encode_table("a", CITIES), "not trained on tables"),
        (lambda: namer.encode_table("a", CITIES, layer=1), "last layer"),
        (lambda: namer.encode_table("a", [CITIES, CITIES]), "1 text.* and 2 tables"),
        (lambda: namer.encode_table("a", "none.csv"), "cannot read none.csv"),
        (lambda: namer.encode_table("a", jsonl("b.jsonl", [CITIES])), "Pass its tables as dicts"),
        (lambda: namer.encode_table("a", "none.csv", encoding="no"), "encoding"),
        (lambda: namer.generate(Path("a.csv")), "xlm generate --input a.csv"),
        (lambda: namer.generate("Once upon a time"), "It can name a table's"),
        (lambda: namer.generate(CITIES, num_samples=2), "ranked, not sampled"),
    ]:
        with pytest.raises(xlm.XLMError, match=message):
            attempt()
    with pytest.warns(xlm.XLMWarning, match="none is suggested"):
        assert namer.generate(CITIES) == ""


def test_all_of_a_long_text_counts(namer):
    table = {"header": ["year", "tense"], "rows": [["1234", "past"]]}
    start = f"{QUESTION} " * 30
    first, second = namer.encode_table([start + "year", start + "tense"], table)
    assert len(first.tokens) == len(first.pieces) == len(namer.tokenizer.encode(start + "year"))
    assert not np.allclose(first.columns, second.columns, atol=1e-6)


def test_the_length_follows_wide_tables_and_asks_past_the_context(caplog):
    caplog.set_level(logging.INFO, "xlm")
    wide = {"header": [f"c{n}" for n in range(40)], "rows": [["past"] * 40] * 2}
    run = {"task": "table", "train": jsonl("a.jsonl", [wide] * 3), "tokenizer": "word"}
    assert options_of(**run).bptt_len > 128
    assert "do not fit" not in caplog.text
    assert options_of(**run, preset="tiny").bptt_len > 128
    widest = {"header": [f"c{n}" for n in range(1000)], "rows": [["past"] * 1000]}
    with pytest.raises(xlm.DataError, match="give --bptt-len 4096"):
        options_of(**run | {"train": jsonl("b.jsonl", [widest])})


# Nothing is cut


def test_the_end_of_a_long_cell_counts(model):
    def vector(verdict):
        table = {"header": ["id", "review"], "rows": [["1", "the river runs " * 40 + verdict]]}
        return model.encode_table(QUESTION, table).columns[1]

    assert np.abs(vector("through lyon") - vector("not at all")).max() > ROUNDING


@pytest.mark.parametrize("changed", ["column", "context"])
def test_evaluate_scores_all_of_a_table_that_does_not_fit(model, changed, caplog):
    def scores(ending):
        table = {
            "context": "the river runs " * 60,
            "header": [f"city {number}" for number in range(40)],
            "rows": [["oslo"] * 40],
        }
        if changed == "column":
            table["rows"][0][-1] = ending
        else:
            table["context"] += ending
        return model.evaluate("en=" + jsonl("wide.jsonl", [table]))

    assert scores("lyon") != scores("river")
    assert "leave out" not in caplog.text
