"""Files that a release wrote must open, whole, in every later one. They are never written again."""

import shutil
from pathlib import Path

import numpy as np

import gnopt
from gnopt import nn
from gnopt.autodiff import lineage
from tests.oracles import assert_close, dense_gauss_newton, dense_jacobian

FOLDER = Path(__file__).with_name("version-1")
NET = nn.Sequential(nn.Dense(2, 2), nn.ReLU()).with_parameters([1, 2, -3, 4, 0.5, -0.5])
X = np.load(FOLDER / "x.npy")


def test_a_network_with_every_layer():
    images = np.sin(np.arange(96.0)).reshape(6, 1, 4, 4)
    assert_close(nn.load(FOLDER / "network.safetensors")(images), np.load(FOLDER / "network_outputs.npy"))


def test_a_store_is_still_that_of_its_network():
    stored = gnopt.open_jacobian(FOLDER / "jacobian", expect=gnopt.gauss_newton(NET, X))
    assert_close(stored[:, :], dense_gauss_newton(NET, X))


def test_a_checkpoint_resumes(tmp_path):
    path, steps = shutil.copy(FOLDER / "checkpoint.safetensors", tmp_path), []
    options = {
        "max_iterations": 2,
        "validation": (X, X),
        "callback": lambda _, entry: steps.append(entry.iteration),
    }
    run = gnopt.train(NET, X, np.ones((3, 2)), checkpoint=path, **options)
    assert (steps, len(run.history)) == ([2], 3)


def test_a_trace():
    trace = lineage.load(FOLDER / "trace")
    assert_close(trace.recompute(s=3.0), np.tanh(X @ trace.recompute("w") + [1, 2])[::-1] * 3 + 2)


def test_a_posterior():
    precision, J = (
        dense_gauss_newton(NET, X[[0, 1, 1, 2]], reduction="sum") / 0.25 + 2 * np.eye(6),
        dense_jacobian(NET, X),
    )
    assert_close(
        gnopt.load_posterior(FOLDER / "posterior.safetensors").covariance(X),
        J @ np.linalg.inv(precision) @ J.mT,
    )


def test_approximations_of_a_network():
    dense = dense_gauss_newton(NET, X) + 0.5 * np.eye(6)
    explicit = {}
    for method in ("direct", "rows", "units", "kronecker"):
        P = gnopt.load_approximation(FOLDER / f"{method}.npz", expect=gnopt.gauss_newton(NET, X))
        explicit[method] = P @ np.eye(6)
        assert_close(P.solve(explicit[method]), np.eye(6))
    assert_close(explicit["direct"], dense)
    assert_close(explicit["rows"], dense)
    units = np.array([0, 0, 1, 1, 0, 1])
    assert_close(explicit["units"], dense * (units[:, None] == units))
    # The Kronecker form is K's diagonal in its own eigenvectors.
    values, vectors = np.linalg.eigh(explicit["kronecker"])
    assert_close(np.diag(vectors.T @ dense @ vectors), values)


def test_a_hierarchy():
    times = np.sin(np.arange(520.0))
    dense = np.exp(-abs(times[:, None] - times))
    K = gnopt.from_entries(lambda rows, cols: dense[np.ix_(rows, cols)], len(dense))
    P = gnopt.load_approximation(FOLDER / "hierarchical.npz", expect=K)
    assert_close(P.solve(dense + 0.5 * np.eye(520)), np.eye(520), 1e-6)
    assert_close(P.with_damping(2) @ np.eye(520), dense + 2 * np.eye(520), 1e-6)


def test_a_model_of_a_table():
    model = gnopt.load_table_model(FOLDER.with_name("version-3") / "table_model.safetensors")
    found = model.predict({"x": [3, None], "c": ["b", "a"], "d": ["2012-05-05", "2019-01-01"]})
    assert_close(found["y"], np.array([2.98327403, 29.83087136]), 1e-7)
    assert_close(found["y_sd"], np.array([0.58309852, 19.92207478]), 1e-7)
