import fcntl
import json
from types import SimpleNamespace

import numpy as np
import pytest

import gnopt
from gnopt import nn
from tests.oracles import assert_close, dense_gauss_newton, mlp

NET, X = mlp(5, 6, 3, last=nn.ReLU), np.random.default_rng(0).standard_normal((300, 5))
K = gnopt.gauss_newton(NET, X)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr("gnopt.matrices.store.writer.BLOCK_BYTES", (8000, 8000))
    gnopt.write_jacobian(K, tmp_path / "store")
    return tmp_path / "store"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_it_serves_the_same_matrix(store, rng):
    stored, dense, v = (
        gnopt.open_jacobian(store, expect=K),
        dense_gauss_newton(NET, X),
        rng.standard_normal(57),
    )
    assert_close(stored[:, :], dense)
    assert_close(stored.block([50, 3, 3], [-1, 20]), dense[np.ix_([50, 3, 3], [-1, 20])])
    assert_close(stored @ v, dense @ v)
    assert_close(stored.diagonal(), dense.diagonal())
    assert_close(stored.jacobian.columns([4, 55]), K.jacobian.columns([4, 55]))
    assert stored.layout == NET.layout.shapes


def test_blocks_are_column_major_and_zero_rows_are_dropped(store):
    manifest = json.loads((store / "manifest.json").read_text())
    blocks = [[np.load(store / block["file"]) for block in panel["blocks"]] for panel in manifest["panels"]]
    assert len(blocks[0]) > 1
    assert all(block.flags.f_contiguous for panel in blocks for block in panel)
    A = np.block(blocks)
    assert len(A) == np.count_nonzero(NET(X)) < 900
    assert_close(A.T @ A, dense_gauss_newton(NET, X))


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (gnopt.gauss_newton(NET.with_parameters(NET.parameters * 2), X), "weights"),
        (gnopt.gauss_newton(NET, X + 1e-12), "data"),
        (gnopt.gauss_newton(NET, X, "binary_cross_entropy"), "loss"),
        (gnopt.gauss_newton(NET, X, reduction="sum"), "loss"),
        (gnopt.gauss_newton(mlp(5, 6, 3, last=nn.Tanh), X), "architecture"),
    ],
)
def test_another_matrix_is_told_apart_and_overwrites_nothing(store, other, difference):
    before = contents(store)
    with pytest.raises(gnopt.FormatError, match=f"stale.*other {difference}$"):
        gnopt.open_jacobian(store, expect=other)
    with pytest.raises(gnopt.InputError, match=f"other {difference};"):
        gnopt.write_jacobian(other, store)
    assert contents(store) == before


def flip_a_bit(path):
    path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1]))


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("block*", flip_a_bit, "altered"),
        ("block*", lambda path: path.write_bytes(path.read_bytes()[:-8]), "truncated"),
        ("block*", lambda path: path.unlink(), "missing"),
        ("manifest.json", lambda path: path.unlink(), "unfinished"),
        ("manifest.json", lambda path: path.write_text(path.read_text()[:200]), "truncated"),
        (
            "manifest.json",
            lambda path: path.write_text(path.read_text().replace("900", "901", 1)),
            "do not cover",
        ),
        (
            "manifest.json",
            lambda path: path.write_text(path.read_text().replace("block-", "../block-")),
            "damaged",
        ),
    ],
)
def test_damage_is_found_and_writing_again_mends_it(store, pattern, damage, message):
    damage(max(store.glob(pattern)))
    with pytest.raises(gnopt.FormatError, match=message):
        gnopt.open_jacobian(store).diagonal()
    gnopt.write_jacobian(K, store)
    assert_close(gnopt.open_jacobian(store).diagonal(), K.diagonal())


def test_a_block_that_changes_after_its_first_use(store):
    stored = gnopt.open_jacobian(store)
    stored[:, :]
    flip_a_bit(max(store.glob("block*")))
    with pytest.raises(gnopt.FormatError, match="altered"):
        stored[:, :]


def test_a_newer_version_is_neither_read_nor_overwritten(store):
    (store / "manifest.json").write_text('{"format": "gnopt-jacobian", "version": 2}')
    before = contents(store)
    for use in (gnopt.open_jacobian, lambda folder: gnopt.write_jacobian(K, folder)):
        with pytest.raises(gnopt.FormatError, match="version 2"):
            use(store)
    assert contents(store) == before


def test_a_sound_store_is_not_written_again(store):
    before = {path: path.stat().st_ino for path in store.glob("block*")}
    gnopt.write_jacobian(K, store)
    assert {path: path.stat().st_ino for path in store.glob("block*")} == before


@pytest.mark.parametrize("name", ["manifest.json", "claim.json", "block-1-2.npy"])
def test_a_users_file_is_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(gnopt.GnoptError, match=name):
        gnopt.write_jacobian(K, tmp_path)
    assert contents(tmp_path) == {name: b"{}"}


def test_two_writers_exclude_each_other(store):
    with open(store / ".lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(gnopt.InputError, match="another job"):
            gnopt.write_jacobian(K, store)


def test_a_disk_that_is_too_small_is_refused_and_leaves_the_folder_free(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=20_000))
    with pytest.raises(gnopt.BudgetError, match="the store needs .* kB, but the free space"):
        gnopt.write_jacobian(K, tmp_path)
    assert gnopt.write_jacobian(gnopt.gauss_newton(NET, X[:5]), tmp_path).shape == (15, 57)


class Untraceable(nn.Layer):
    def __init__(self, power):
        self.power = power

    def apply(self, x, parameters):
        return np.fft.fft(x).real ** self.power


@pytest.mark.parametrize(
    "firsts",
    [(nn.Tanh(), nn.ReLU()), (nn.LeakyReLU(0.1), nn.LeakyReLU(0.2)), (Untraceable(1), Untraceable(2))],
)
def test_layers_before_the_first_parameter_belong_to_the_origin(tmp_path, firsts):
    one, other = (gnopt.gauss_newton(nn.Sequential(first, nn.Dense(5, 2)), X[:20]) for first in firsts)
    gnopt.write_jacobian(one, tmp_path)
    gnopt.open_jacobian(tmp_path, expect=one)
    with pytest.raises(gnopt.FormatError, match="other architecture"):
        gnopt.open_jacobian(tmp_path, expect=other)


def test_a_damaged_claim_does_not_keep_a_store_from_being_mended(store):
    (store / "claim.json").write_text("{")
    max(store.glob("block*")).unlink()
    gnopt.write_jacobian(K, store)
    assert_close(gnopt.open_jacobian(store).diagonal(), K.diagonal())
