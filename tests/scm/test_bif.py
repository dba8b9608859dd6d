import gzip
import re

import numpy as np
import pytest

import cfjax
from cfjax import Var

TEXT = """network garden { property author "a; b"; }
variable rain { type discrete [ 2 ] { yes, no }; }
variable hose { type discrete [ 3 ] { 2, 1, 0 }; }
variable soil { type discrete [ 2 ] { <5%, wet/muddy }; }
probability ( rain ) { table 0.2, 0.8; }
probability ( hose | rain ) {
  (no) 0.5, 0.3, 0.2;
  (yes) 0.0, 1e-1, 0.9;
}
probability ( soil | hose, rain ) {
  (0, no) 0.9, 0.1;
  (1, no) 0.4, 0.6;
  default 0.0, 1.0;
}
"""
ROWS = "(no) 0.5, 0.3, 0.2;\n  (yes) 0.0, 1e-1, 0.9;"


def read(tmp_path, text, name="network.bif"):
    data = text.encode() if isinstance(text, str) else text
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    return cfjax.from_bif(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (TEXT, "a.bif"),
        (TEXT, "a.bif.gz"),
        ("\ufeff// A title\r\n" + TEXT.replace("\n", "\r\n\r\n/* a { note */"), "a.BIF"),
        (re.sub(r"[,|]", " ", TEXT).replace("rain", '"rain"').replace("table", "TABLE"), "a.bif"),
        (TEXT.replace(ROWS, "table 0 0.5 0.1 0.3 0.9 0.2;"), "a.bif"),
    ],
)
def test_dialects_give_one_network(key, tmp_path, text, name):
    model = read(tmp_path, text, name)
    found = cfjax.probability(key, model, Var("hose") == 1, Var("soil") == "<5%")
    assert found.value == pytest.approx(0.12 / (0.12 + 0.18))
    assert cfjax.probability(key, model, Var("rain") == 1).value == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("(no)", "(never)", "line 7: 'never' is no label of 'rain'"),
        ("(no)", "(yes)", "given twice"),
        ("default 0.0, 1.0;", "", r"no row for \(2, yes\)"),
        ("0.2, 0.8", "0,2, 0,8", "needs 2 probabilities here; got 4"),
        ("0.2, 0.8", "20, 80", "add up to 1"),
        ("hose | rain", "hose | sun", "'sun' has no variable block"),
        ("( rain ) { table", "( rain | soil ) { default", "cycle"),
        (TEXT, "", "no variables"),
        (TEXT, "<?xml version='1.0'?><BIF>", "expected 'network'"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cause(tmp_path, old, new, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, TEXT.replace(old, new))


def test_a_damaged_file_is_refused_or_is_a_whole_network(tmp_path):
    rng, data, accepted = np.random.default_rng(0), TEXT.encode(), 0
    for _ in range(1500):
        (start, source), (cut, copied) = rng.integers(len(data), size=2), rng.integers(8, size=2)
        new = data[source : source + copied] if rng.random() < 0.8 else rng.bytes(copied)
        try:
            model = read(tmp_path, data[:start] + new + data[start + cut :])
        except ValueError as error:
            assert "network.bif" in str(error)  # noqa: PT017
            continue
        accepted += 1
        assert len(model.variables) == 3
        for table in model.structure.tables.values():
            np.testing.assert_allclose(table.probabilities.sum(axis=-1), 1)
    assert 0 < accepted < 300
