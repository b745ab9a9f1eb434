"""Results go into a sheet, and come back graded, whatever a spreadsheet has done to the file."""

import csv
import json
from pathlib import Path

import openpyxl
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyuqfast import Decision, Estimate, Field, Sentence, read_results, to_frame
from pyuqfast.records import results
from pyuqfast.records.results import Result
from pyuqfast.records.sheets import cells
from pyuqfast.records.sheets.gold import joined

TEXTS = ["=1+1", "@SUM(A1)", "Grüße, 北京", 'two\nlines; "quoted"', "-5 is low", "1/2", "a\x07b"]
IDS = ["007", 12345678901234567, "1e5", "Sep 27", 4, "t-5", "=A1"]


def decided(team, late=True):
    shares = {name: float(name == team) for name in ("billing", "007")}
    decisions = {
        "team": Decision(value=team, probabilities=shares, mean=0.9, question_digest="t"),
        "late": Decision(value=late, type="noul", probabilities={True: 0.7, False: 0.3}, mean=0.7),
    }
    return Estimate(decisions=decisions, mean=0.7)


def save(path, some):
    Path(path).write_text("".join(json.dumps(result.line()) + "\n" for result in some))


def graded(gold, path="results.jsonl"):
    return list(joined(lambda: results.read(Path(path)), Path(gold))())


@pytest.fixture
def tickets(cli):
    rows = zip(IDS, TEXTS, strict=True)
    save(
        "results.jsonl",
        [Result(i, None, None, decided("007"), x, {"team": "old"}) for i, x in rows],
    )


def fill(path, delimiter=",", encoding="utf-8", title=None, **golds):
    """Grade a CSV sheet, and save it as Excel may."""
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        rows = [row | golds for row in csv.DictReader(file)]
    with Path(path).open("w", encoding=encoding, errors="replace", newline="") as file:
        file.write(f"{title}\r\n\r\n" if title else "")
        writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(reversed(rows))


@given(st.text(max_size=12) | st.text("'=-0123456789./ eTRUE", max_size=6))
def test_any_text_comes_back_and_starts_no_formula(text):
    cell = cells.guarded(text)
    assert cells.unguarded(cell) == text
    assert not cell.lstrip().startswith(("=", "+", "@"))
    assert not cell.startswith("-") or float(cell) <= 0


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize(
    "saved", [(), (";", "cp1252"), ("\t", "utf-16"), (";", "utf-8", "Tickets")]
)
def test_a_csv_sheet_reads_back(cli, tickets, saved):
    assert cli("export", "results.jsonl", "-o", "sheet.csv")[0] == 0
    frame = pandas.read_csv("sheet.csv", dtype=str)
    assert frame["id"].tolist() == [
        *("'007", "'12345678901234567", "'1e5", "'Sep 27", "4", "t-5", "'=A1")
    ]
    assert (frame["input"][0], frame["team"][0], frame["input_team"][0]) == ("'=1+1", "'007", "old")
    fill("sheet.csv", *saved, gold_team="Billing ", gold_late="TRUE")
    assert [x.grades for x in graded("sheet.csv")] == [{"team": False, "late": True}] * 7


def test_a_workbook_holds_text_and_reads_back(cli, tickets):
    cli("export", "results.jsonl", "-o", "sheet.xlsx")
    workbook = openpyxl.load_workbook("sheet.xlsx")
    headings, *rows = workbook.active.iter_rows()
    assert [(row[1].value, row[1].data_type) for row in rows[:6]] == [(x, "s") for x in TEXTS[:6]]
    for row in rows[1:]:
        row[[cell.value for cell in headings].index("gold_team")].value = "007"
    workbook.save("sheet.xlsx")
    assert [x.correct for x in graded("sheet.xlsx")] == [None] + [True] * 6

    status, _, message = cli("export", "results.jsonl", "-o", "sheet.xlsx")
    assert (status, "would be lost" in message) == (2, True)
    for _ in range(2):  # The second replaces the first.
        assert cli("export", "results.jsonl", "--gold", "sheet.xlsx", "-o", "all.parquet")[0] == 0
    assert pandas.read_parquet("all.parquet")["team_disagrees"].tolist() == [None] + [False] * 6


def test_a_frame_has_the_columns_of_an_export(cli, tickets):
    cli("export", "results.jsonl", "-o", "sheet.parquet")
    frame = to_frame(read_results("results.jsonl"))
    assert list(frame) == list(pandas.read_parquet("sheet.parquet"))
    assert (frame["id"].tolist(), frame["input"].tolist()) == (IDS, TEXTS)


def test_rows_to_grade_are_a_random_sample_that_can_grow(cli):
    rows = [Result(i, {"team": "007"}, True, decided("007"), f"Ticket {i}") for i in range(400)]
    save("results.jsonl", rows)
    for size in 50, 100:
        cli("export", "results.jsonl", "--to-grade", str(size), "-o", f"{size}.csv")
    few, more = pandas.read_csv("50.csv"), pandas.read_csv("100.csv")
    assert few["id"].tolist() == more["id"].tolist()[:50]
    assert more["id"].nunique() == 100 and 160 < more["id"].mean() < 240
    assert more["gold_team"].isna().all() and "disagrees" not in more


@pytest.mark.parametrize(
    ("sheet", "fault"),
    [
        ("id,team\n4,billing\n99,billing\n", "line 3, id '99': No result has this id"),
        ("id,input,team\n4,Another text,billing\n", "id '4': The result with this id has another"),
        ("input,team\nAnother text,billing\n", "no result has its input"),
        ("id,team\n4,billing\n4,007\n", "other gold for the same record"),
        ("id,gold_tem\n4,billing\n", "`tem`, which is no question"),
        ("id,team,team_confidence\n4,007,0.9\n", "has no gold answers"),  # It is the model's own.
        ("ticket,team\n4,billing\n", "no column `id`, `input` or `question`"),
    ],
)
def test_gold_that_does_not_fit_is_named(cli, tickets, sheet, fault):
    Path("gold.csv").write_text(sheet)
    status, _, message = cli("eval", "results.jsonl", "--gold", "gold.csv")
    assert (status, fault in message) == (2, True), message


def test_another_run_grades_and_is_compared_in_pairs(cli):
    teams = {"small": ["007"] * 30 + ["billing"] * 10, "large": ["007"] * 20 + ["billing"] * 20}
    for name, own in teams.items():
        save(name, [Result(i, None, None, decided(x), f"Ticket {i}") for i, x in enumerate(own)])
    figures = json.loads(cli("eval", "small", "--gold", "large", "--json")[1])
    assert (figures["accuracy"], figures["commonest_accuracy"]) == (0.75, 0.5)

    Path("gold.csv").write_text("ID;Team\n" + "".join(f"{i}.0;billing\n" for i in range(10, 40)))
    paired = json.loads(cli("eval", "small", "large", "--gold", "gold.csv", "--json")[1])
    assert (paired["only_right"], paired["p_value"]) == ([0, 10], pytest.approx(2 / 2**10))
    assert cli("eval", "small", "large", "--gold", "gold.csv")[1].startswith("Verdict: large is")
    shares = json.loads(cli("eval", "small", "--gold", "gold.csv", "--json")[1])["shares"]
    assert [(x["decided"], x["share"]) for x in shares["team"]["options"]] == [(0.25, 1), (0.75, 0)]


def test_short_answers(cli):
    answers = [Estimate(answer=x, mean=0.5) for x in ("1250", "paris", "3.5")]
    save("results.jsonl", [Result(i, None, None, x, f"Q{i}") for i, x in enumerate(answers)])
    Path("gold.csv").write_text("question;gold;correct\nq0;$1,250.00;\nQ1;;no\nQ2;3,5;\n")
    assert [x.correct for x in graded("gold.csv")] == [True, False, True]


def test_fields(cli):
    fields = {"name": "Ada", "items[0]": 2.5, "items.length": 1, "note": None}
    answer = json.dumps({"name": "Ada", "items": [2.5], "note": None})
    estimate = Estimate(answer=answer, fields={n: Field(value=x) for n, x in fields.items()})
    gold = {"name": "Eve", "items": [2.5], "note": None}
    grades = dict.fromkeys(fields, True) | {"name": False}
    save("graded.jsonl", [Result(0, gold, False, estimate, "Q", grades=grades)])
    save("results.jsonl", [Result(0, None, None, estimate, "Q")])
    cli("export", "graded.jsonl", "-o", "sheet.csv")
    assert graded("sheet.csv")[0].grades == grades
    fill("sheet.csv", ";", **{"gold_name": "Ada", "gold_items[0]": "2,5", "gold_note": ""})
    assert graded("sheet.csv")[0].correct
    Path("part.csv").write_text("id,gold_name\n0,Ada\n")
    with pytest.raises(ValueError, match=r"fill in `gold_items\[0\]`"):
        graded("part.csv")
    assert graded("graded.jsonl")[0].correct  # By another run, its answer counts and not its gold.


def test_sentences(cli):
    def checked(*verdicts):
        texts = zip(["One.", "Two."], [0, 5], verdicts, strict=True)
        sentences = [
            Sentence(text=x, start=i, end=i + 4, support=0.5, verdict=v) for x, i, v in texts
        ]
        return Result(0, None, None, Estimate(reply="One. Two.", sentences=tuple(sentences)), "Q")

    save("results.jsonl", [checked("supported", "supported")])
    save("larger.jsonl", [checked("contradicted", "supported")])
    cli("export", "results.jsonl", "-o", "sheet.csv")
    fill("sheet.csv", gold_sentence_1="yes", gold_sentence_2="no")
    assert [graded(x)[0].grades for x in ("sheet.csv", "larger.jsonl")] == [
        [True, False],
        [False, True],
    ]


def test_a_run_reads_a_workbook_and_writes_a_sheet(cli, folder):
    workbook = openpyxl.Workbook()
    for row in ["Sums"], [], ["Question", "Paths", "Gold"], [12, '["The answer is 4."]', 4]:
        workbook.active.append(row)
    workbook.save("in.xlsx")
    assert cli("run", "in.xlsx", "--model", folder, "-o", "out.csv")[0] == 0
    row = pandas.read_csv("out.csv").iloc[0]
    assert (row["question"], row["answer"], row["disagrees"]) == (12, 4, False)
    assert read_results("out.results.jsonl")[0].origin.gold == 4
    assert "already exists" in cli("run", "in.xlsx", "--model", folder, "-o", "in.xlsx")[2]
