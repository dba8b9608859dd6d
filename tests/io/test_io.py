import json
import os
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
import safetensors.numpy

import cfjax
from tests.helpers import assert_right

pytestmark = pytest.mark.usefixtures("unoptimised")

FILES = Path(__file__).parents[1] / "saved"
FILE = FILES / "proposal_v1.safetensors"
x, y = cfjax.Var("x"), cfjax.Var("y")
MODEL = cfjax.SCM(
    noise={"uz": dist.Normal(), "ux": dist.Normal(), "uy": dist.Normal()},
    equations={
        "z": lambda uz: uz,
        "x": lambda z, ux: z + ux,
        "y": lambda x, uz, uy: x + uz + uy,
    },
)


def test_a_proposal_of_format_1_still_answers_well(key):
    events = [y.near(3, 1), (x > 1) & (y < 2)]
    estimate = cfjax.probability(key, MODEL, events, proposal=cfjax.load(FILE), num_samples=1000)
    assert_right(estimate, [0.155873, 0.079595])
    assert estimate.ess.min() > 850  # untrained weights are as right, but give under 700


def test_a_published_proposal_of_format_1_still_hits(key):
    proposal = cfjax.load(FILES / "published_proposal_v1.safetensors")
    event = x.near(1, 1) & y.near(2, 1.5)
    estimate = cfjax.probability(key, MODEL, event, proposal=proposal, num_samples=1000)
    assert estimate.hit_rate > 0.8  # the model's own is 0.26


def test_any_damage_is_an_error(tmp_path):
    whole, rng = FILE.read_bytes(), np.random.default_rng(0)
    damaged = [whole[:size] for size in (0, 5, 100, len(whole) - 1)] + [
        whole + b"\n",
        b"a,b\n1,2\n",
    ]
    for place in [*rng.integers(1000, size=100), *rng.integers(len(whole), size=20)]:
        damaged.append(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
    for content in [*damaged, safetensors.numpy.save({"weights": np.zeros(3)})]:
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(ValueError, match=r"file is damaged, or is not from cfjax.save"):
            cfjax.load(tmp_path / "file")


def test_a_newer_format_says_to_upgrade(tmp_path):
    safetensors.numpy.save_file({}, tmp_path / "file", {"cfjax": json.dumps({"version": 99})})
    with pytest.raises(ValueError, match=r"format version 99.*upgrade cfjax"):
        cfjax.load(tmp_path / "file")


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError("the disk is full")

    (tmp_path / "file").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="disk is full"):
        cfjax.save(cfjax.load(FILE), tmp_path / "file")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_a_private_file_stays_private(tmp_path):
    (tmp_path / "file").touch(0o600)
    cfjax.save(cfjax.load(FILE), tmp_path / "file")
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600


def test_transposed_arrays_are_saved_as_they_read(tmp_path):
    proposal = cfjax.load(FILE)
    cfjax.save(jax.tree.map(np.asfortranarray, proposal), tmp_path / "file")
    jax.tree.map(np.testing.assert_array_equal, cfjax.load(tmp_path / "file"), proposal)


def test_bad_paths_and_objects_are_refused(tmp_path):
    with pytest.raises(TypeError, match="and then a path"):
        cfjax.save(tmp_path / "file", cfjax.load(FILE))
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        cfjax.save(cfjax.load(FILE), tmp_path / "absent" / "file")
    with pytest.raises(IsADirectoryError, match="names a folder"):
        cfjax.save(cfjax.load(FILE), f"{tmp_path}/absent/")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="not a regular file"):
        cfjax.save(cfjax.load(FILE), tmp_path / "pipe")
    with pytest.raises(IsADirectoryError):
        cfjax.load(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        cfjax.load(tmp_path / "absent")
