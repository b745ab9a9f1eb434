import csv
import io
import json
import tracemalloc

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from pyuqfast.records import files
from pyuqfast.records.columns import Columns
from pyuqfast.records.source import Source

pytestmark = pytest.mark.filterwarnings("ignore:.*(Windows-1252|read as a question)")

RECORDS = [
    {"id": "a", "question": 'Café; "two", or €3?', "gold": "3.5"},
    {"id": "b", "question": "One line,\nand another", "gold": "B"},
]
EXPECTED = [(r["id"], r["question"], r["gold"], None) for r in RECORDS]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def read(name, data, fields=None, **layout):
        fields = fields or Columns()
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        entries = Source(folder / name, fields, files.Layout(**layout)).entries()
        return [(x.id, x.prompt, x.gold, x.error and str(x.error)) for x in entries]

    return read


def delimited(records, delimiter, above=""):
    writer = csv.DictWriter(
        text := io.StringIO(), records[0], delimiter=delimiter, lineterminator="\n"
    )
    writer.writeheader()
    writer.writerow({})
    writer.writerows(records)
    return above + text.getvalue()


TITLE = "Week 3, questions\n\n"
FORMS = {
    "a.jsonl": lambda rs: "\n\n".join(json.dumps(r, ensure_ascii=False) for r in rs),
    "lines.json": lambda rs: "\n".join(json.dumps(r, ensure_ascii=False) for r in rs),
    "a.json": lambda rs: json.dumps(rs, ensure_ascii=False, indent=2),
    "titled.json": lambda rs: json.dumps({"title": "Week 3", "data": rs}, ensure_ascii=False),
    "a.csv": lambda rs: delimited(rs, ","),
    "semicolons.CSV": lambda rs: delimited(rs, ";", TITLE),
    "hinted.csv": lambda rs: delimited(rs, ";", "sep=;\n"),
    "a.tsv": lambda rs: delimited(rs, "\t", TITLE),
    "unicode.txt": lambda rs: delimited(rs, "\t"),
    "no-suffix": lambda rs: delimited(rs, ",", TITLE),
}
SAVED = pytest.mark.parametrize(
    ("encoding", "newline"),
    [
        ("utf-8", "\n"),
        ("utf-8-sig", "\r\n"),
        ("utf-16", "\r\n"),
        ("utf-16-be", "\r"),
        ("cp1252", "\r\n"),
    ],
)


@SAVED
@pytest.mark.parametrize("name", FORMS)
def test_a_file_as_people_save_it_reads_as_a_clean_one(read, name, encoding, newline):
    renamed = [{f" {key.upper()} ": value for key, value in r.items()} for r in RECORDS]
    for records in RECORDS, renamed:
        assert read(name, FORMS[name](records).replace("\n", newline).encode(encoding)) == EXPECTED


@SAVED
@pytest.mark.parametrize("name", ["q.txt", "q.csv"])
def test_one_question_on_each_line(read, name, encoding, newline):
    text = f"{TITLE} Question \nCafé, or tea; or both?\n\n[Hard] Why?\n".replace("\n", newline)
    assert [r[:2] for r in read(name, text.encode(encoding))] == [
        (0, "Café, or tea; or both?"),
        (1, "[Hard] Why?"),
    ]


def test_parquet(read):
    rows = [{f" {key.title()}": value for key, value in r.items()} for r in RECORDS]
    parquet.write_table(pyarrow.Table.from_pylist([rows[0], {}, rows[1]]), data := io.BytesIO())
    assert read("a.parquet", data.getvalue()) == read("unnamed", data.getvalue()) == EXPECTED
    with pytest.raises(ValueError, match="not a whole Parquet file"):
        read("a.parquet", data.getvalue()[:-9])


def test_a_bad_row_spoils_no_other(read):
    rows = read("a.csv", 'question,gold\n"Open,1\nSplit, here,2\n"Padded" ,3\n"Fine",4\n')
    assert [bool(fault) for *_, fault in rows] == [True, True, False, False]
    assert read("a.tsv", 'question\tgold\n"Hi" means?\t1\n') == [(0, '"Hi" means?', "1", None)]


def test_a_decimal_comma_is_read_or_asked_about(read):
    text = "question;gold\na;3,5\nb;1,250\nc;1.250,5\n"
    (_, _, first, _), (*_, fault), (_, _, last, _) = read("a.csv", text)
    assert (first, "--decimal" in fault, last) == ("3.5", True, "1250.5")
    assert [read("a.csv", text, decimal=mark)[1][2] for mark in ("comma", "point")] == [
        "1.250",
        "1,250",
    ]


@pytest.mark.parametrize("cells", [("3,5", "1.250"), ("1,250", "3,5")])
def test_a_decimal_comma_puts_the_whole_column_in_doubt(read, cells):
    with pytest.raises(ValueError, match="--decimal"):
        read("a.tsv", "question\tgold\na\t{}\nb\t{}\n".format(*cells))


@pytest.mark.parametrize("cell", ["(12.25)", "12.25-", "#DIV/0!"])
def test_a_cell_that_would_grade_wrongly_is_a_fault(read, cell):
    (*_, fault), (_, _, gold, _) = read("a.csv", f"question,gold\na,{cell}\nb,NaN\n")
    assert (cell in fault, gold) == (True, None)


@pytest.mark.parametrize("cell", ['["A: 1", "it\'s 2"]', "['A: 1', \"it's 2\"]"])
def test_a_cell_may_hold_a_list(tmp_path, cell):
    (tmp_path / "a.csv").write_text(delimited([{"question": "x", "paths": cell}], ","))
    (entry,) = Source(tmp_path / "a.csv", Columns()).entries()
    assert [path.text for path in entry.record.paths] == ["A: 1", "it's 2"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "query,gold\nx,1", "--question-column"),
        ("a.jsonl", '{"query": "x"}', r"it has query.*--question-column"),
        ("a.csv", "question,Question\nx,y", "two columns"),
        ("a.json", '{"train": [{}], "test": [{}]}', "`train` and `test`"),
        ("a.json", '[\n{"question": "x"},\n]', "line 3"),
        ("a.csv", b"PK\x03\x04", "Excel"),
        ("a.txt", b"\xff\xfea\x00b", "--encoding"),
        ("a.csv", "question\n", "no records"),
    ],
)
def test_an_unclear_file_is_refused_with_the_way_out(read, name, data, message):
    with pytest.raises(ValueError, match=message):
        read(name, data)


def test_the_options_settle_it(read):
    data = "Query,Truth\nПочему?,1".encode("cp1251")
    assert read("a.csv", data, Columns("query", gold="truth"), encoding="cp1251") == [
        (0, "Почему?", "1", None)
    ]


def test_limits(read):
    lines = [json.dumps({"question": "x"})[:-1] + f', "y": {"[" * n}{"]" * n}}}' for n in (31, 32)]
    rows = read("a.jsonl", "\n".join([*lines, "x" * 16_000_001, lines[0]]))
    assert [fault and fault[:18] for *_, fault in rows] == [
        None,
        "It is nested over ",
        "The line has over ",
        None,
    ]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "no-suffix"])
def test_line_formats_stream(tmp_path, name):
    (tmp_path / name).write_text(FORMS[name]([{"id": "a", "question": "x" * 2000}] * 3000))
    tracemalloc.start()
    count = Source(tmp_path / name, Columns()).tally.count
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < 2_000_000) == (3000, True)


CELLS = st.text(st.characters(codec="utf-8", exclude_characters="\r\ufeff\x1a"), min_size=1)


@given(
    st.lists(CELLS.filter(lambda text: text == text.strip()), min_size=1), st.sampled_from(",;\t")
)
def test_any_text_survives_a_cell(read, questions, delimiter):
    records = [{"id": "x", "question": question} for question in questions]
    assert [row[1] for row in read("a.csv", delimited(records, delimiter))] == questions


PIECES = [
    *(bytes([b]) for b in b'\n\r\0",;\t[]{}:1 \\\x81\xe9'),
    b"question",
    b'"gold"',
    b"\xff\xfe",
]
PIECES += [
    b'{"question":',
    b"question,paths,gold\n",
    b'"paths":',
    b"NaN",
    b"1e999",
    b"PAR1",
    b'"\\ud800"',
]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt"])
@given(pieces=st.lists(st.sampled_from(PIECES), max_size=30))
def test_any_bytes_give_records_or_one_sentence(read, name, pieces):
    try:
        rows = read(name, b"".join(pieces))
    except ValueError as error:
        assert (type(error), name in str(error)) == (ValueError, True)
    else:
        assert all(prompt is not None or fault for _, prompt, _, fault in rows)
        json.dumps([(label, gold) for label, _, gold, _ in rows], allow_nan=False)
