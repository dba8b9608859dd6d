"""Files as people save them give the clean table, or name the cause and the flag."""

import datetime
import decimal
import gzip
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cfjax.cli import files
from cfjax.cli.options import Options
from cfjax.tables import schema

CLEAN = "sex,pay,town,zip,ok\nF,1200.5,Zürich,01234,True\nM,,NA,99999,False\nF,3.25,,01234,True\n"
TABLE = pd.DataFrame(
    {
        "sex": ["F", "M", "F"],
        "pay": [1200.5, np.nan, 3.25],
        "town": ["Zürich", "NA", np.nan],
        "zip": [1234, 99999, 1234],
        "ok": [True, False, True],
    },
    index=[1, 2, 3],
)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
DAYS = pd.Series(pd.to_datetime(["2020-05-03", "1955-12-31", "2021-01-02"]), [1, 2, 3])


@pytest.fixture
def load(tmp_path):
    def load(content, name="t.csv", like=None, **flags):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return files.read(tmp_path / name, Options(**{"sensitive": ["sex"]} | flags), like)

    return load


@pytest.fixture
def read(load):
    return lambda *file, **flags: load(*file, **flags).table


def column(*cells, sep=","):
    return f"sex{sep}x\n" + "".join(f'F{sep}"{cell}"\n' for cell in cells)


def written(frame, source, name="t.csv"):
    files.write(frame, source, buffer := io.BytesIO(), Path(name))
    return buffer.getvalue()


def workbook(**sheets):
    with pd.ExcelWriter(buffer := io.BytesIO(), engine="openpyxl") as book:
        for name, frame in sheets.items():
            frame.to_excel(book, sheet_name=name, index=False, startrow=2)
    return buffer.getvalue()


def parquet(table):
    pq.write_table(table, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("sex", '"sex"'),
        CLEAN.replace("\n", "\r\n", 2),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\nM", "\n\n,,,,\n  \nM") + ",,,,\n",
        CLEAN.replace(",", ", ").replace("Zürich", '"Zürich"'),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n", ",\n", 1),
        CLEAN.replace("M,,", "M,N/A,").replace("True", "TRUE"),
        CLEAN.replace("M,,", "M,?,"),
        CLEAN.replace("M,,", "M,#DIV/0!,"),
        CLEAN.replace("1200.5", '"1,200.5"'),
        CLEAN.replace("ü", "u\u0308"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "|"),
        GERMAN,
        GERMAN.replace("1200", "1.200"),
        GERMAN.replace("1200", "1\u00a0200"),
    ],
)
def test_harmless_forms_give_the_same_table(read, content):
    pd.testing.assert_frame_equal(read(content), TABLE)


@pytest.mark.parametrize(
    "title", ["Staff\n", "Pay by sex, 2026\n\n", "sex\n", "By,sex,,,\n", '"Best" pay\n', "sep=;\n"]
)
@pytest.mark.parametrize("content", [CLEAN, GERMAN])
def test_a_title_is_left_out_and_mentioned(read, title, content):
    with pytest.warns(UserWarning, match="above the header"):
        pd.testing.assert_frame_equal(read(title + content), TABLE)
    pd.testing.assert_frame_equal(read(title + content, skip_rows=title.count("\n")), TABLE)


@pytest.mark.parametrize("last", ["F,1,a|b|c|d|e|f|g,1,True", "F,1,'a,1,True\nM,1,b',1,True"])
def test_no_cell_changes_how_the_file_is_split(read, last):
    assert len(read(CLEAN + last)) == 4 + last.count("\n")


def test_names_are_those_of_pandas(load):
    content = ',"pay\n(net)",x,Sex,x\n0,1,2,F,3\n'
    source = load(content)
    assert list(source.table) == list(pd.read_csv(io.StringIO(content)))
    assert written(source.table, source).decode().replace("\r", "") == content


def test_other_formats_and_names(read):
    read(CLEAN.replace("F", "X"), "t1.csv")
    for content, name in (
        (CLEAN, "t[1].csv"),
        (gzip.compress(CLEAN.encode()), "t.csv.gz"),
        (workbook(notes=pd.DataFrame({"by": ["me"]}), staff=TABLE), "t.XLSX"),
    ):
        pd.testing.assert_frame_equal(read(content, name), TABLE)
    two = workbook(old=TABLE[:1], new=TABLE.assign(day=DAYS))
    with pytest.raises(ValueError, match="--sheet='old'"):
        read(two, "t.xlsx")
    assert read(two, "t.xlsx", sheet="new")["day"].tolist() == DAYS.tolist()
    for name in "t.xlsx", "t.csv.gz", "t.parquet":
        with pytest.raises(ValueError, match=name):
            read(CLEAN, name)


@pytest.mark.parametrize(
    ("content", "message", "fix"),
    [
        (CLEAN.replace(",", ":"), "no column 'sex'", {"sep": ":"}),
        (CLEAN.replace("1200.5", "1 200.5"), "line 2: .*--thousands", {"thousands": " "}),
        (CLEAN.replace("1200.5", '"1200,5"').replace("3.25", '"3,25"'), "--dec", {"decimal": ","}),
        (CLEAN.encode("cp1252"), "--encoding=cp1252", {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), "--encoding=utf-16", {"encoding": "utf-16"}),
    ],
)
def test_other_forms_are_read_with_a_flag(read, content, message, fix):
    with pytest.raises(ValueError, match=message):
        read(content)
    pd.testing.assert_frame_equal(read(content, **fix), TABLE)


def test_a_mark_before_three_digits_is_never_guessed(load, read):
    content = column("950", "50.844", sep=";")
    with pytest.raises(ValueError, match=r"line 3: column 'x' has '50\.844'.*--decimal"):
        read(content)
    for flags in {"decimal": ","}, {"thousands": "."}, {"like": load(GERMAN)}:
        assert read(content, **flags)["x"][2] == 50844
    assert read(content, decimal=".")["x"][2] == read(column("50.844"))["x"][1] == 50.844
    assert read("sex;x;y\nF;50.844;1,5\n")["x"][1] == 50844
    assert read("sex;x;y\nF;50.844;1.5\n")["x"][1] == 50.844


def test_a_stray_word_does_not_turn_numbers_into_labels(read):
    content = column(*range(20), *["unknown"] * 10)
    with pytest.raises(ValueError, match=r"line 22: column 'x' has 'unknown'.*--missing='unknown'"):
        read(content)
    assert read(content, missing=["unknown"])["x"].sum() == 190
    assert read(content, text=["x"])["x"][1] == "0"


@pytest.mark.parametrize(
    "layout",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m/%d/%y", "%d-%b-%y"),
        *("%d %B %Y", "%b %d, %Y", "%Y-%m-%dT%H:%M:%S", "%m/%d/%Y %I:%M %p"),
    ],
)
def test_dates_are_read_and_new_ones_spelt_alike(load, layout):
    source = load(column(*DAYS.dt.strftime(layout)))
    assert source.table["x"].tolist() == DAYS.tolist()
    later = DAYS + pd.Timedelta(days=40)
    back = pd.read_csv(io.BytesIO(written(source.table.assign(x=later), source)))
    assert back["x"].tolist() == later.dt.strftime(layout).tolist()


def test_the_order_of_day_and_month_is_never_guessed(load, read):
    content = column("03/04/2020")
    with pytest.raises(ValueError, match=r"line 2: .*'03/04/2020'.*--date-format='%d/%m/%Y'"):
        read(content)
    assert read(content, dates=["x"], date_format="%d/%m/%Y")["x"][1].month == 4
    assert read(content, date_format="%m/%d/%Y")["x"][1].month == 3
    assert read(content, like=load(column("13/04/2020")))["x"][1].month == 4
    assert read("sex,x,y\nF,03/04/2020,4/13/2020\n")["x"][1].month == 3
    assert read(content, text=["x"])["x"][1] == "03/04/2020"


def test_what_only_resembles_a_date_is_one_on_request(read):
    for cells in ("40-47-84", "20-32-06"), ("1.2.10", "1.3.11"), ("2020-01", "2020-02"):
        assert tuple(read(column(*cells))["x"]) == cells
    assert read(column("20200131"), dates=["x"])["x"][1] == pd.Timestamp("2020-01-31")


def test_time_zones_keep_their_instants(load, read):
    assert read(column("13/01/2020 01:00 +0100"))["x"][1] == pd.Timestamp("2020-01-13", tz="UTC")
    source = load(column("2020-01-01T09:00:00+09:00", "2020-01-01T00:00:00Z"))
    assert set(source.table["x"]) == {pd.Timestamp("2020", tz="UTC")}
    frame = source.table.assign(x=source.table["x"] + pd.to_timedelta([0, 1], "h"))
    assert written(frame, source).split()[1:] == [
        b"F,2020-01-01T09:00:00+09:00",
        b"F,2020-01-01T01:00:00+00:00",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header"),
        ("sex,pay\n", "no rows"),
        (CLEAN + "F,1\n", "line 5 has 2 cells, but the header has 5"),
        (CLEAN + "F,1,a,b,1,True\n", "line 5 has 6 cells, but the header has 5"),
        (CLEAN + 'F,1,a,1,"True\nM,1,a,1,True\n', "line 5: .*quotes"),
        (CLEAN + ",1203.75,Total,,\n", "line 5, looks like totals"),
        (CLEAN + "Total,1203.75,,,\n", "line 5, looks like totals"),
        (CLEAN + ",1203.75,,,\n", "line 5: .*'sex' has a missing value.*totals"),
        (CLEAN.replace("1200.5", "$1200.5"), "no units"),
        (CLEAN.replace("sex", "kind").replace("F,3", "sex,3"), "no column 'sex'"),
        (column("13/01/2020", "14/01/2020", "01/15/2020"), "line 4: .*not a date like the others"),
        ("sex" + ",x" * 4596 + "\n", "4,597 columns"),
        (CLEAN + "F,1,a,1,True\n" * 100, "more than 100 rows"),
    ],
)
def test_broken_files_are_named(read, content, message, monkeypatch):
    monkeypatch.setattr(schema, "MOST_ROWS", 100)
    with pytest.raises(ValueError, match=message):
        read(content)


def test_only_changed_cells_are_spelt_anew(load):
    big = 2**60 + 1
    source = load(
        f"sex;pay;zip;n;ok;id;town\nF;1.200,50;07;?;TRUE;{big};york \nM;-1e3;12;2;FALSE;;York\n"
    )
    assert source.table["id"][1] == big
    frame = source.table.assign(sex="F", pay=[1200.5, 2.5], zip=[7, 8], n=np.nan, ok=True)
    assert written(frame, source).decode().splitlines()[1:] == [
        f"F;1.200,50;07;?;TRUE;{big};york ",
        "F;2,5;08;?;TRUE;;York",
    ]
    stored = pq.read_table(io.BytesIO(written(frame, source, "t.parquet"))).to_pydict()
    assert (stored["zip"], stored["id"], stored["pay"]) == (
        ["07", "08"],
        [big, None],
        [1200.5, 2.5],
    )
    assert gzip.decompress(written(frame, source, "t.tsv.gz")).startswith(b"sex\tpay")


def test_parquet_goes_through_whole(load):
    paris = pa.timestamp("ns", "Europe/Paris")
    table = pa.table(
        {
            "sex": pa.array(["F", "M"]).dictionary_encode(),
            "id": [2**60 + 1, None],
            "hash": pa.array([2**64 - 1, None], pa.uint64()),
            "count": pa.array([1, None], pa.int8()),
            "map": pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int64())),
            "list": [[2**60 + 1, None], []],
            "record": [{"a": 1}, {"a": None}],
            "seen": pa.array([1, None], paris),
            "day": [datetime.date(2020, 1, 1), None],
            "price": [decimal.Decimal("1.10"), None],
        }
    )
    source = load(parquet(table), "t.parquet")
    frame = source.table.assign(count=source.table["count"] + 1)
    back = pq.read_table(io.BytesIO(written(frame, source, "t.parquet")))
    assert back.equals(table.set_column(3, "count", pa.array([2, None], pa.int8())))
    text = pd.read_csv(io.BytesIO(written(frame, source)), dtype=str).iloc[0]
    assert list(text[["id", "count", "list"]]) == [f"{2**60 + 1}", "2", f"[{2**60 + 1}, null]"]


def test_a_parquet_files_index_is_kept(load):
    frame = TABLE.astype({"zip": "Int32", "sex": "category"}).rename_axis("person")
    source = load(frame.to_parquet(), "t.parquet")
    back = pd.read_parquet(io.BytesIO(written(source.table, source, "t.parquet")))
    pd.testing.assert_frame_equal(back, frame)
    assert written(source.table, source).startswith(b"person,sex")


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_written_text_is_never_a_formula(load, name):
    cells = ["=1+1", "+x", "-x", "@x", " =x", "\t=x", "-1+1", "a\r=x", "plain"]
    frame = pd.DataFrame({"sex": "F", "=head": cells, "kind": pd.Categorical(cells), "n": -1e-9})
    content = frame.to_csv(lineterminator="\r\n") if name == "t.csv" else frame.to_parquet()
    source = load(content, name)
    back = pd.read_csv(io.BytesIO(written(source.table, source)))
    expected = [f"'{cell}" for cell in cells[:7]] + cells[7:]
    assert back["'=head"].tolist() == back["kind"].tolist() == expected
    assert (back["n"] == -1e-9).all()
