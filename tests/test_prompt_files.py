import csv
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preftune.config import Prompts
from preftune.data.prompt_sources import read_texts
from preftune.errors import PreftuneError


def read(path, **settings):
    return [text for text, _ in read_texts(Prompts(source=str(path), **settings)) if text]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffNA\r\n\r\nYes, 007\r\n"),
        ("a.csv", 'prompt\nNA\n"Yes, 007"\n'),
        ("a.CSV", "\ufeffMy prompts;\r\n;\r\nid; Prompt \r\n1;NA\r\n;\r\n2;Yes, 007\r\n"),
        ("a.tsv", "prompt\tid\nNA\t1\nYes, 007\t2"),
        ("a.jsonl", '{"Prompt": "NA"}\n\n{"prompt": "Yes, 007", "id": 2}\n'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read(tmp_path / name) == read(tmp_path) == ["NA", "Yes, 007"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "café".encode("utf-16"), "not UTF-8"),
        ("a.csv", b"text\nhello\n", "column named 'prompt'"),
        ("a.csv", b"prompt,id\nYes, no,1\n", "row 2 has more cells"),
        ("a.csv", b'prompt\n"open\n', "not valid CSV"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": 3}\n', "row 2"),
        ("a.jsonl", b"[" * 100_000, "nested deeper"),
        ("a.txt", b"a\n\n" + b"b" * 1_000_001, "row 3 is longer than the limit"),
        ("a.xlsx", b"PK", "use one of"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_names_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PreftuneError, match=cause):
        read(tmp_path / name)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.text('a ,;\t"\n\ré', min_size=1), min_size=1), st.sampled_from(",;\t"))
def test_any_text_survives_a_csv(tmp_path_factory, texts, separator):
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("id", "prompt"), *enumerate(texts)])
    assert read(path) == texts


def test_a_data_set_is_read_through_datasets(tmp_path):
    (tmp_path / "train.jsonl").write_text("".join(json.dumps({"text": f"t{n}"}) + "\n" for n in range(9)))
    assert read(f"hub:{tmp_path}", column="text", limit=3) == ["t0", "t1", "t2"]
    with pytest.raises(PreftuneError, match="cannot load the data set"):
        read(f"hub:{tmp_path}", split="nope")
