"""Files as people save them give the clean table, or name the cause and the flag."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cfjax.cli import files
from cfjax.cli.dialect import Dialect
from cfjax.tables import schema

CLEAN = "sex,pay,town,zip,ok\nF,1200.5,Zürich,01234,True\nM,,NA,99999,False\nF,3.25,,01234,True\n"
TABLE = pd.DataFrame(
    {
        "sex": ["F", "M", "F"],
        "pay": [1200.5, np.nan, 3.25],
        "town": ["Zürich", "NA", np.nan],
        "zip": ["01234", "99999", "01234"],
        "ok": [True, False, True],
    },
    index=[1, 2, 3],
)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, **flags):
        (tmp_path / "t.csv").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return files.read(tmp_path / "t.csv", Dialect(**flags), ["sex"])

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("\nM", "\n\n,,,,\n  \nM") + ",,,,\n",
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("M,,", "M,N/A,").replace("True", "TRUE"),
    ],
)
def test_harmless_forms_give_the_same_table(read, content):
    pd.testing.assert_frame_equal(read(content), TABLE, check_dtype=False)


@pytest.mark.parametrize(
    ("content", "message", "given", "fix"),
    [
        (GERMAN, "pass --sep=';'$", {}, {"sep": ";", "decimal": ","}),
        (GERMAN, "line 2: column 'pay' has '1200,5'.*--decimal", {"sep": ";"}, {"decimal": ","}),
        (CLEAN.replace(",", "\t"), "--sep=tab", {}, {"sep": "\t"}),
        ("Pay by sex, 2026\n\n" + CLEAN, "pass --skip-rows=2", {}, {"skip_rows": 2}),
        ("sex\n" + CLEAN, "pass --skip-rows=1", {}, {"skip_rows": 1}),
        (CLEAN.replace("1200.5", '"1,200.5"'), "--thousands", {}, {"thousands": ","}),
        (CLEAN.encode("cp1252"), "--encoding=cp1252", {}, {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), "--encoding=utf-16", {}, {"encoding": "utf-16"}),
    ],
)
def test_other_forms_name_the_flag_that_reads_them(read, content, message, given, fix):
    with pytest.raises(ValueError, match=message):
        read(content, **given)
    pd.testing.assert_frame_equal(read(content, **given | fix), TABLE, check_dtype=False)


def test_a_stray_word_does_not_turn_numbers_into_labels(read):
    content = "sex,age\n" + "".join(f"F,{age}\n" for age in range(20)) + "M,?\n" * 10
    with pytest.raises(ValueError, match=r"line 22: column 'age' has '\?'.*--missing='\?'"):
        read(content)
    assert read(content, missing=["?"])["age"].sum() == 190
    assert read(content, text=["age"])["age"][1] == "0"


def test_dates_are_never_guessed(read):
    content = "sex,day\nF,01/02/2024\n"
    with pytest.raises(ValueError, match="--date-format"):
        read(content, dates=["day"])
    assert read(content, dates=["day"], date_format="%d/%m/%Y")["day"][1].month == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header"),
        ("sex,pay\n", "no rows"),
        (CLEAN + "F,1\n", "line 5 has 2 cells, but the header has 5"),
        (CLEAN + 'F,1,a,1,"True\n', "line 5: .*quotes"),
        (CLEAN.replace("1200.5", "$1200.5"), "no units"),
        ("sex" + ",x" * 500 + "\n", "501 columns"),
        (CLEAN * 30, "more than 100 rows"),
    ],
)
def test_broken_files_are_named(read, content, message, monkeypatch):
    monkeypatch.setattr(schema, "MOST_ROWS", 100)
    with pytest.raises(ValueError, match=message):
        read(content)


def test_written_text_is_never_a_formula():
    cells = ["=1+1", "+x", "-x", "@x", " =x", "\t=x", "a\r=x", "plain"]
    frame = pd.DataFrame({"=head": cells, "kind": pd.Categorical(cells), "n": -1.0})
    files.write(frame, buffer := io.BytesIO(), Path("t.csv"), Dialect())
    written = pd.read_csv(io.BytesIO(buffer.getvalue()))
    assert list(written) == ["'=head", "kind", "n"]
    expected = [f"'{cell}" for cell in cells[:6]] + cells[6:]
    assert written["'=head"].tolist() == written["kind"].tolist() == expected
    assert (written["n"] == -1).all()
