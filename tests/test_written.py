"""Written replies, cut marks, "all bad" and example replies: at the desk, and in files."""

import csv
import json
from itertools import cycle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preftune.data.conversations import pack
from preftune.errors import PreftuneError
from preftune.labels import quality
from preftune.labels.desk import MAX_REPLY, BadAnswer, Desk, Task
from preftune.labels.export import write_picks
from preftune.labels.formats.ballot import Columns
from preftune.labels.importing import import_labels
from preftune.labels.reading import read_labels
from preftune.labels.store import IMPORTED, PEOPLE, Example, Pick, Question, Rejection, Selection, Store
from preftune.labels.team import add_known_questions
from preftune.run.plan import Plan

CARDS = [" a", " b", " c", " d"]
SUFFIXES = [".jsonl", ".parquet", ".csv"]


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def new_store(folder):
    store = Store(folder / "labels.sqlite")
    store.rows("PRAGMA synchronous = OFF")
    return store


def open_desk(store, task=None, wanted=1):
    task = task or Task("o", PEOPLE, 100)
    questions = [Question(n, f"p{n}", CARDS, wanted=wanted, cut=[1]) for n in range(30)]
    store.add_questions(task.origin, "train", questions)
    return Desk(store, task)


def respond(desk, name, response):
    """With a card's text, an outcome, or a reply of one's own."""
    showing = desk.question_for(name)
    if response in CARDS:
        desk.answer(showing.ticket, "pick", showing.cards.index(response))
    elif response in ("all_bad", "flag", "skip"):
        desk.answer(showing.ticket, response)
    else:
        desk.write(showing.ticket, response)
    return showing


@pytest.fixture
def store(tmp_path):
    return new_store(tmp_path)


@pytest.fixture
def bring(store, tmp_path):
    """Imports rows, or a CSV's text."""

    def call(content, name="file", replace=False, **columns):
        path = tmp_path / (name + (".csv" if isinstance(content, str) else ".json"))
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        return import_labels(store, path, Columns(**columns), replace=replace)

    return call


def test_each_person_keeps_their_own_reply_and_a_cards_text_is_a_pick_of_it(store):
    desk = open_desk(store, wanted=3)
    showing = respond(desk, "x", " one\r\ntwo\r3\n")
    assert showing.cut == [card == " b" for card in showing.cards]
    assert not desk.write(showing.ticket, "again")
    respond(desk, "y", "other")
    respond(desk, "z", "c\n")
    assert store.picks(PEOPLE) == [
        Pick("p0", [*CARDS, "one\ntwo\n3"], 4, [], True, [1]),
        Pick("p0", [*CARDS, "other"], 4, [], True, [1]),
        Pick("p0", CARDS, 2, [], False, [1]),
    ]
    assert (store.count_picks(PEOPLE), desk.question_for("w").prompt) == (3, "p1")


def test_the_key_of_a_pick_is_fixed_and_no_other_kind_shares_it():
    assert Pick("a", ["b", "c"], 1, cut=[0]).key == "50e7dfd70e"
    assert Pick("p", ["a", "b"], 0).key != Rejection("p", ["a", "a", "b"]).key
    assert Rejection("p", ["a", "b"]).key == Rejection("p", ["b", "a"]).key
    assert Rejection("p", ["a"]).key != Example("p", "a").key


@pytest.mark.parametrize("text", [" \n", "x" * (MAX_REPLY + 1), "half \ud83d"], ids=range(3))
def test_a_refused_reply_leaves_the_question_open(store, text):
    ticket = (desk := open_desk(store)).question_for("x").ticket
    with pytest.raises(BadAnswer):
        desk.write(ticket, text)
    assert desk.write(ticket, "x" * MAX_REPLY)


def test_an_undone_reply_comes_back_even_after_the_questions_have_changed(store):
    first = respond(desk := open_desk(store), "x", "mine")
    desk = open_desk(store, Task("warmer", PEOPLE, 100))
    desk.question_for("x")
    desk.undo(first.ticket)
    again = desk.question_for("x")
    assert (again[1:], desk.draft(again.ticket), store.picks(PEOPLE)) == (first[1:], "mine", [])
    desk.write(again.ticket, "better")
    assert [pick.candidates[-1] for pick in store.picks(PEOPLE)] == ["better"]
    assert desk.draft(desk.question_for("x").ticket) == ""


def test_all_bad_counts_under_the_rules_of_a_pick(store):
    desk = open_desk(store, Task("o", PEOPLE, 4, "be kind"), wanted=2)
    tickets = [respond(desk, "x", response).ticket for response in ("all_bad", "all_bad", " a", "all_bad")]
    assert (desk.progress().picks, desk.question_for("y")) == (4, None)
    desk.undo(tickets[-1])
    respond(desk, "y", "flag")
    assert store.rejections(PEOPLE) == [Rejection("p1", CARDS)]
    for chosen, count in [
        (Selection(PEOPLE, instruction="Be kind", origin="o"), 2),
        (Selection(PEOPLE, limit=1), 1),
        (Selection(PEOPLE, instruction="be rude"), 0),
        (Selection(PEOPLE, origin="other"), 0),
    ]:
        assert (store.count_answers(chosen), len(store.rejections(chosen))) == (count, min(count, 1))
    store.set_excluded("x", True)
    assert (store.count_answers(PEOPLE), store.rejections(PEOPLE)) == (0, [])


def test_a_comparison_takes_no_reply_and_counts_all_bad(store):
    desk = open_desk(store, Task("blind", "blind", 4))
    with pytest.raises(BadAnswer, match="blind comparison"):
        respond(desk, "x", "mine")
    respond(desk, "x", "all_bad")
    assert desk.progress().picks == 1


def test_written_replies_upset_no_measure_of_quality(store, tmp_path):
    desk = open_desk(store, wanted=3)
    for number in range(12):
        for name, response in ("x", " a"), ("y", " a"), ("writer", f"mine {number}"):
            respond(desk, name, response)
    (path := tmp_path / "known.jsonl").write_text(json.dumps({"prompt": "k", "candidates": CARDS, "best": 0}))
    desk.known_origin, desk.known_share = add_known_questions(store, path), 1
    assert respond(desk, "writer", "not trained on").prompt == "k"
    writer = quality.people(store)[0]
    assert (writer.kinds, writer.habit, writer.misses_known) == ({"written": 13}, None, False)
    assert (quality.agreement(store).observed, len(store.all_picks())) == (1, 36)
    path.write_text(json.dumps({"prompt": "k", "reply": "r"}))
    with pytest.raises(PreftuneError, match="no known answers"):
        add_known_questions(store, path)


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("Question;Answer;Topic\r\nQ;Right away \r\n", {}),
        ("id,topic,prompt,reply\n1,lids,Q,Right away\n", {}),
        ("ask,say,rating\nQ,Right away,5\n", {"prompt": ["ask"], "reply": "Say"}),
        ([{"instruction": "Q", "input": "", "output": "Right away", "id": 1}], {}),
        ([{"prompt": turns("Q"), "completion": turns("Q", "Right away")[1:]}], {}),
        ([{"messages": turns("Q", "Right away"), "prompt": "Q"}], {}),
    ],
)
def test_each_form_of_example_is_read_and_counts_as_no_answer(store, bring, content, columns):
    bring(content, **columns)
    assert store.examples() == [Example("Q", "Right away")]
    assert (store.count_answers(IMPORTED), store.picks(IMPORTED), store.all_picks()) == (0, [], [])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("prompt,left,right,answer\nQ,x,y,left\n", "add --reply answer"),
        ("prompt,a,b,output\nQ,one two three,y,one two three\n", "add --reply output"),
        ("prompt,old,new,answer\nQ,x,y,Model B\n", "add --reply answer"),
        ("prompt,option_a,option_b,answer\nQ,x,y,A\n", "name it with --best"),
        ("prompt,response,other_response\nQ,x,y\n", "add --reply response"),
        ([{"prompt": "Q", "completion": "R", "label": False}], "also has: label"),
        ([{"instruction": "Sum up", "input": "text", "output": "R"}], "--prompt instruction --prompt input"),
        ([{"input": "Q", "output": "R"}], "name it with --prompt"),
        ([{"messages": "hello"}], "not a list of turns"),
        ([{"prompt": "Q", "candidates": CARDS, "best": 0, "written": True}], "must be the last"),
        ([{"prompt": "Q", "candidates": CARDS, "best": 0, "all_bad": True}], "both a pick and"),
        ([{"prompt": "Q", "candidates": CARDS, "best": 0, "cut": [4]}], "from 0 to 3"),
    ],
    ids=range(12),
)
def test_a_doubtful_file_is_refused(store, bring, content, cause):
    with pytest.raises(PreftuneError, match=cause):
        bring(content)
    assert store.value("SELECT count(*) FROM answers") == 0


def test_a_file_of_picks_gives_no_example(store, bring):
    table = "prompt,response_a,response_b,best,answer\nQ,x,y,a,reference\nR,,,,reference\n"
    bring(table)
    bring([{"chosen": turns("S", "x"), "rejected": turns("S", "y"), "messages": turns("S", "x")}])
    with pytest.raises(PreftuneError, match="has candidates or a pick"):
        bring(table, reply="answer")
    assert (store.count_picks(IMPORTED), store.examples()) == (2, [])


def test_examples_are_accounted_for_never_doubled_and_can_be_corrected(store, bring):
    table = "prompt,reply\np,one\np,two\n ,lost\nq,\np,one\n"
    dropped = {"the prompt is empty": [4], "the reply is empty": [5], "repeats an earlier row": [6]}
    assert bring(table).dropped == dropped
    assert bring(table, labeler="x").entries == []
    assert bring(table.replace("two", "2")).corrected == 1
    with pytest.raises(PreftuneError, match="--replace"):
        bring("prompt,reply\nnew,new\np,three\n", "other")
    bring("prompt,reply\np,three\n", "other", labeler="x")
    assert [example.reply for example in store.examples()] == ["one", "2", "three"]
    chats = [{"messages": turns("a", "b", "c", "d")}, {"messages": turns("a")}]
    assert bring(chats).dropped == {"the last turn is not the assistant's": [2]}
    assert store.examples()[-1] == Example(pack(turns("a", "b", "c")), "d")


TEXT = st.text("a1=+-@' ,;\t\"\r\né", max_size=4)
OWN_TEXT = st.text("a1=-' ,\"\né", max_size=4).map(str.strip).filter(bool)
PROMPT = OWN_TEXT | TEXT.map(lambda text: pack(turns(text, "b", "c")))
CANDIDATES = st.lists(TEXT, min_size=2, max_size=4, unique=True)
CUT = st.sampled_from([[], [0], [0, 1]])
PICK = st.builds(Pick, PROMPT, CANDIDATES, st.integers(0, 1), st.just([]), st.just(False), CUT)
WRITTEN = st.builds(
    lambda pick, text: pick._replace(
        candidates=[*pick.candidates, text], best=len(pick.candidates), written=True
    ),
    PICK,
    OWN_TEXT,
)
REJECTIONS = st.lists(st.builds(Rejection, PROMPT, st.lists(TEXT, min_size=2, max_size=4)), max_size=2)
EXAMPLES = st.lists(st.builds(Example, PROMPT, OWN_TEXT), max_size=2, unique=True)


@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.tuples(st.lists(PICK | WRITTEN, max_size=3), REJECTIONS, EXAMPLES).filter(any))
def test_every_kind_of_answer_survives_a_file_and_is_added_once(tmp_path_factory, suffix, kinds):
    store = new_store(folder := tmp_path_factory.mktemp("trip"))
    write_picks([answer for kind in kinds for answer in kind], path := folder / f"a{suffix}", suffix)
    assert not import_labels(store, path, Columns()).dropped
    assert not import_labels(store, path, Columns()).entries
    assert (store.picks(IMPORTED), store.rejections(IMPORTED), store.examples()) == kinds
    if suffix == ".csv":
        with path.open(encoding="utf-8-sig", newline="") as file:
            assert not [
                cell for row in csv.reader(file) for cell in row if cell.lstrip().startswith((*"=+-@",))
            ]


def test_plain_picks_keep_their_three_columns(tmp_path):
    for suffix in ".jsonl", ".csv":
        write_picks([Pick("p", ["a", "b"], 1)], tmp_path / f"a{suffix}", suffix)
    assert json.loads((tmp_path / "a.jsonl").read_text()) == {
        "prompt": "p",
        "candidates": ["a", "b"],
        "best": 1,
    }
    assert (tmp_path / "a.csv").read_text().splitlines()[1] == '"p","a","b","1","preftune 1"'


def test_a_persons_run_moves_whole_to_another_and_says_what_gives_no_pair(make_run, preftune, tmp_path):
    run = make_run(labeler__kind="human")
    desk = open_desk(run.store, Plan(run).labeling)
    for response in " a", "mine", "all_bad":
        respond(desk, "x", response)
    (path := tmp_path / "examples.csv").write_text("prompt,say\nq,r\n")
    assert "kept 1 example," in preftune("import", run.folder, path, "--reply", "say")[1]
    for suffix in SUFFIXES:
        everything = "2 picks, 1 all-bad answer and 1 example"
        assert everything in "".join(preftune("export", run.folder, path := tmp_path / f"out{suffix}")[1:])
        assert "kept 0 picks, dropped 4" in preftune("import", run.folder, path)[1]
        assert everything in preftune("import", (other := make_run(suffix[1:])).folder, path)[1]
        assert other.store.picks(IMPORTED) == run.store.picks(PEOPLE)
        assert (other.store.count_answers(IMPORTED), other.store.examples()) == (3, [("q", "r")])
    warning = preftune("export", run.folder, path := tmp_path / "pairs.jsonl", "--pairs")[2]
    assert "1 all-bad answer and 1 example gave no pair" in warning
    assert [json.loads(line)["chosen"] for line in path.read_text().splitlines()] == [" a"] * 3 + ["mine"] * 4


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.sampled_from(["\n", "\\", "[user]", "=a", " ", "'", "é"])).map("".join), min_size=2)
)
def test_any_conversation_reads_back_from_a_csv(tmp_path_factory, contents):
    prompt = pack(
        [{"role": role, "content": text} for role, text in zip(cycle(["system", "user"]), contents)]
    )
    picks, path = (
        [Pick(prompt, ["a", "b"], 1), Pick("[user]\nplain", ["a", "b"], 0)],
        tmp_path_factory.mktemp("csv") / "p.csv",
    )
    write_picks(picks, path, ".csv")
    assert "\x1e" not in (text := path.read_text()) and '"[system]\n' in text
    assert [label.pick[:3] for label in read_labels(path, Columns()).labels] == [pick[:3] for pick in picks]


def test_a_conversation_in_a_csv_of_format_1_still_imports(tmp_path):
    prompt = pack([{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hello"}])
    with (path := tmp_path / "old.csv").open("w", newline="") as file:
        rows = [
            ["prompt", "candidate_0", "candidate_1", "best", "format"],
            [prompt, "a", "b", 1, "preftune 1"],
        ]
        csv.writer(file).writerows(rows)
    assert read_labels(path, Columns()).labels[0].pick.prompt == prompt
