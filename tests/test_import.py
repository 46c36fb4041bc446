import csv
import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from preftune import run_all
from preftune.data.conversations import as_messages, pack
from preftune.errors import PreftuneError
from preftune.labels.export import write_picks
from preftune.labels.formats import openai
from preftune.labels.formats.ballot import Columns, split_shared
from preftune.labels.reading import read_labels
from preftune.labels.store import Pick
from preftune.run.plan import Plan

HEADER = "prompt,candidate_0,candidate_1,candidate_2,best\n"


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def read(tmp_path):
    """Rows, or a CSV's text, to (prompt, winner, candidates) and the dropped rows."""

    def call(content, **columns):
        path = tmp_path / ("a.csv" if isinstance(content, str) else "a.json")
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        reading = read_labels(path, Columns(**columns))
        picks = [label.pick for label in reading.labels]
        return [(p.prompt, p.candidates[p.best], p.candidates) for p in picks], dict(reading.dropped)

    return call


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "candidates": ["a", "b"], "best": 0},
        {"prompt": "Q", "chosen": "a", "rejected": "b"},
        {"prompt": [user("Q")], "chosen": [assistant("a")], "rejected": [assistant("b")]},
        {"chosen": [user("Q"), assistant("a")], "rejected": [user("Q"), assistant("b")]},
        {"prompt": "Q", "chosen": [user("Q"), assistant("a")], "rejected": [user("Q"), assistant("b")]},
        {"prompt": "Q", "response_a": "a", "response_b": "b", "best": "A"},
        {
            "instruction": "Q",
            "completions": [
                {"response": "a", "overall_score": 1, "annotations": {"honesty": {"Rating": "5"}}},
                {"response": "b", "overall_score": 10, "annotations": {"honesty": {"Rating": "2"}}},
            ],
        },
    ],
)
def test_each_format_gives_the_same_pick(read, row):
    assert read([row]) == ([("Q", "a", ["a", "b"])], {})


@pytest.mark.parametrize(
    ("texts", "prompt"), [(["A cat", "A cat sat"], "A cat"), (["Yes ", "No"], ""), (["A cat", "A cow"], "A")]
)
def test_a_shared_prompt_is_split_off_between_words(texts, prompt):
    assert split_shared(texts) == (prompt, [text.removeprefix(prompt) for text in texts])


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.text("ab \n", max_size=6), min_size=2, max_size=3))
def test_the_split_always_rebuilds_the_originals(texts):
    prompt, endings = split_shared(texts)
    assert [prompt + ending for ending in endings] == texts


def test_a_transcript_splits_at_its_last_shared_assistant_turn(tmp_path):
    start = "\n\nHuman: Hi\n\nAssistant: Yes?\n\nHuman: Tea?\n\nAssistant: No.\n\nHuman: Why?\n\nAssistant:"
    row = {"chosen": start + " It is late.", "rejected": start + " It is cold."}
    (path := tmp_path / "hh.jsonl.gz").write_bytes(gzip.compress(json.dumps(row).encode()))
    ((_, pick, _),) = read_labels(path, Columns()).labels
    assert pick == Pick(start, [" It is late.", " It is cold."], 0)
    assert [turn["content"] for turn in as_messages(pick.prompt)] == ["Hi", "Yes?", "Tea?", "No.", "Why?"]


def test_openais_token_ids_are_decoded(read, tiny, monkeypatch):
    tokenizer = Tokenizer.from_file(f"{tiny}/tokenizer.json")
    monkeypatch.setattr(openai, "load_tokenizer", lambda: tokenizer)
    texts = {"query": "The door", "sample0": " a", "sample1": " b", "sample2": " c", "sample3": " d"}
    row = {key: [*tokenizer.encode(text).ids, 50259] for key, text in texts.items()} | {"best": 2}
    assert read([row, row])[0] == [("The door", " c", [" a", " b", " c", " d"])] * 2


def test_label_studio_takes_the_top_of_a_ranking_and_leaves_out_cancelled_and_draft_work(read):
    def ranking(*order):
        return {"result": [{"type": "ranker", "from_name": "rank", "value": {"ranker": {"rank": order}}}]}

    task = {
        "data": {"prompt": "Q", "items": [{"id": name, "body": name.lower()} for name in "ABC"]},
        "annotations": [ranking(*"BCA"), ranking(*"ABC") | {"was_cancelled": True}],
        "drafts": [ranking(*"CAB")],
    }
    pair = {
        "data": {"prompt": "R", "answer1": "x", "answer2": "y"},
        "annotations": [{"result": [{"type": "pairwise", "value": {"selected": "right"}}]}],
    }
    assert read([task, pair]) == ([("Q", "b", ["a", "b", "c"]), ("R", "y", ["x", "y"])], {"cancelled": [1]})


def test_argilla_takes_rank_1_and_leaves_out_drafts(read):
    def ranks(*places):
        return [{"value": f"response_{n}", "rank": rank} for n, rank in zip("abc", places, strict=True)]

    row = {"prompt": "Q", "response_a": "a", "response_b": "b", "response_c": "c"}
    row |= {"order.responses": [ranks(3, 1, 2), ranks(1, 2, 3)], "order.responses.users": ["1", "2"]}
    row |= {"order.responses.status": ["submitted", "draft"]}
    assert read([row]) == ([("Q", "b", ["a", "b", "c"])], {"not submitted (draft)": [1]})


@pytest.mark.parametrize(
    "text",
    [
        HEADER.replace(",", ", ") + '"two\r\nlines", "NA", null, 007, 0\nTotal, , , , 3\n',
        "\ufeff" + HEADER.replace("\n", "\r\n") + '"two\r\nlines",NA,null,007,0\r\n',
        'Picks\n\n Prompt ;Candidate 0;CANDIDATE_1;candidate_2;Best\n;;;;\n"two\r\nlines";NA;null;007;0.0\n',
    ],
)
def test_a_csv_keeps_each_string_exactly(read, text):
    assert read(text)[0] == [("two\r\nlines", "NA", ["NA", "null", "007"])]


def test_how_best_counts_is_never_guessed(read):
    unclear = HEADER + "p,a,b,c,1\nq,a,b,c,2\n"
    with pytest.raises(PreftuneError, match="add --counts-from 0 or --counts-from 1"):
        read(unclear)
    for text, options, winners in [
        (unclear, {"counts_from": 0}, "bc"),
        (unclear, {"counts_from": 1}, "ab"),
        (unclear + "r,a,b,c,0\n", {}, "bca"),
        (unclear + "r,a,b,c,3\n", {}, "abc"),
    ]:
        assert "".join(winner for _, winner, _ in read(text, **options)[0]) == winners
    with pytest.raises(PreftuneError, match="from 0 in row 4 and from 1 in row 5"):
        read(unclear + "r,a,b,c,0\ns,a,b,c,3\n")


def test_columns_can_be_named_and_each_vote_counts(read):
    text = "ask,left,right,first,second\nQ,x,y,2,0\n"
    columns = {"prompt": ["ask"], "candidates": ["left", "right"], "best": ["first", "second"]}
    assert read(text, **columns, counts_from=1, ties=["0"]) == ([("Q", "y", ["x", "y"])], {"a tie": [2]})


def test_an_import_accounts_for_every_row_is_all_or_nothing_and_adds_nothing_twice(
    preftune, make_run, tmp_path
):
    run, path = make_run(), tmp_path / "picks.csv"
    good = HEADER + "p,a,b,c,0\np,a,b,c,0\nq,a,a,a,1\nr,a,b,,\ns,a,b,,1\n"
    path.write_text(good + "t,a,b,c,9\n")
    code, _, error = preftune("import", run.folder, path)
    assert (code, run.status().labels) == (1, 0)
    assert "row 7" in error
    path.write_text(good)
    assert preftune("import", run.folder, path)[1].splitlines() == [
        "Read 5 rows: kept 3 picks, dropped 2",
        "  1 dropped, no pick: row 5",
        "  1 dropped, the candidates are identical: row 4",
    ]
    assert "3 dropped, already in the run: rows 2, 3, 6" in preftune("import", run.folder, path)[1]
    for name in ("out.jsonl", "out.csv", "out.parquet"):
        preftune("export", run.folder, tmp_path / name)
        assert "kept 0 picks" in preftune("import", run.folder, tmp_path / name)[1]
    assert run.status().labels == 3


TEXT = st.text("a=+-@' ,;\t\"\r\né", max_size=5)
PROMPT = TEXT | TEXT.map(lambda text: pack([user(text), assistant("b"), user("c")]))
PICKS = st.tuples(PROMPT, st.lists(TEXT, min_size=2, max_size=4, unique=True), st.integers(0, 1)).map(
    lambda fields: Pick(*fields)
)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(PICKS, min_size=1, max_size=4))
def test_an_export_reads_back_exactly_and_holds_no_formula(tmp_path_factory, name, picks):
    write_picks(picks, path := tmp_path_factory.mktemp("export") / name, path.suffix)
    assert [label.pick for label in read_labels(path, Columns()).labels] == picks
    if name == "a.csv":
        with path.open(encoding="utf-8-sig", newline="") as file:
            assert not [
                cell for row in csv.reader(file) for cell in row if cell.lstrip().startswith((*"=+-@",))
            ]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "p" * 1_000_001, "chosen": "a", "rejected": "b"}, "1,000,000 characters"),
        ({"prompt": json.loads("[" * 30 + "]" * 30)}, "nested deeper"),
        ({"prompt": "p", "candidates": list(map(str, range(65))), "best": 0}, "64 candidates"),
        ({"data": {}, "annotations": [3]}, "malformed"),
        ({"title": "x"}, "name it with --best"),
    ],
    ids=range(5),
)
def test_a_bad_row_names_the_cause(read, row, cause):
    with pytest.raises(PreftuneError, match=cause):
        read([row])


def test_a_run_trains_on_imported_labels_alone(preftune, make_run, tmp_path):
    rows = [{"prompt": f"Day {n}", "chosen": f" {n} sun", "rejected": f" {n} mud"} for n in range(40)]
    (path := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = make_run(prompts__source="")
    preftune("import", run.folder, path)
    run_all(run)
    result = run.state.records.reward.result
    assert Plan(run).own_label_count() == 0
    assert result.labels == 40 - len(run.prompts.held_out) - len(run.prompts.validation) == 32
    assert result.accuracy > 0.9
    assert "40 picks imported from pairs.jsonl" in (run.folder / "policy" / "README.md").read_text()
