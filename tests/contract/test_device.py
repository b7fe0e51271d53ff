"""Choosing a device, staying on it, and the CUDA sources themselves."""

import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import gnopt
from gnopt.kernels.cuda import launch
from gnopt.solvers.methods import METHODS
from tests.contract.checks import device_sparse
from tests.launch import lacking, python
from tests.oracles import mlp
from tests.standin import MODULES

NVCC = shutil.which(
    "nvcc", path=f"{os.environ['PATH']}{os.pathsep}{sysconfig.get_path('purelib')}/nvidia/cu13/bin"
)
MACROS = {
    "cg": "PRECONDITIONED=double",
    "chain": "OUTPUTS=10",
    "columns": "DEPTH=10",
    "direct": "HEIGHT=7 WIDTH=8 R=3 S=2 STEP_H=1 STEP_W=1 PAD_H=-1 PAD_W=0 P=3 Q=7 SPAN=2 GROUP=6 FLIPPED=1",
    "gram": "WIDE=3 EACH=2 DEPTH=10 RUN=8 COPY=1",
    "images": "HEIGHT=7 WIDTH=8 R=3 S=2 STEP_H=2 STEP_W=1 PAD_H=1 PAD_W=0 P=4 Q=7",
    "rows": "",
    "softmax": "",
    "sweep": "INDEX=int RESULT=3 RANK=37 LANES=16 SPAN=32",
}
EXPERIMENT = """
output = "out"
model = {layers = ["dense 5 9", "tanh", "dense 9 3"], loss = "cross_entropy"}
data = {inputs = "X.npy", targets = "y.npy"}
validation = {inputs = "X.npy", targets = "y.npy"}
train.max_iterations = 2
solve.damping = 1e-2
spectrum = {eigenvalues = 2, ranks = [8]}
"""


@pytest.mark.parametrize(
    "source", sorted(Path(launch.__file__).parent.glob("*.cu")), ids=lambda path: path.name
)
@pytest.mark.parametrize(("card", "real"), [("sm_75", "double"), ("sm_90", "float")])
def test_every_source_compiles(source, card, real, tmp_path):
    if NVCC is None:
        lacking("nvcc; pip install nvidia-cuda-nvcc")
    macros = [f"-D{macro}" for macro in (f"REAL={real}", *MACROS[source.stem].split())]
    subprocess.run(
        [NVCC, "-cubin", f"-arch={card}", *macros, source, "-o", tmp_path / "out"], check=True, timeout=120
    )


def test_the_stand_in_refuses_what_cupy_does(standin):
    x = standin.ones(3)
    for slip in (
        np.asarray,
        lambda x: x + np.ones(3),
        lambda x: np.insert(x, 0, 1),
        lambda x: x.max(initial=0),
    ):
        with pytest.raises(TypeError):
            slip(x)


def test_the_stand_in_has_nothing_that_cupy_lacks():
    cupy, own = pytest.importorskip("cupy"), MODULES["cupy"]
    for ours, theirs in [(own, cupy), (own.linalg, cupy.linalg), (own.cuda, cupy.cuda)]:
        # CuPy does not list cublas, which it loads at the first use.
        assert {name for name in vars(ours) if name[0] != "_"} - set(dir(theirs)) <= {"standin", "cublas"}


def test_the_data_stay_on_the_device(standin, rng):
    """The largest things to reach the host are K's diagonal, a score for each row, and a node's block."""
    net, X, y = (
        mlp(30, 20, 3),
        standin.asarray(rng.random((200, 30))),
        standin.asarray(rng.integers(3, size=200)),
    )
    K, downloads = gnopt.gauss_newton(net, X, "cross_entropy"), standin.standin.downloads
    downloads.clear()
    K @ K.gradient(y), K[:100, :100], K.diagonal()
    assert not any(downloads)
    gnopt.train(net, X, y, "cross_entropy", max_iterations=2)
    gnopt.factorize(
        device_sparse(scipy.sparse.random_array((60, 60), density=0.5, rng=rng)),
        2,
        regularization=1,
        max_iterations=1,
    )
    for method in METHODS:
        gnopt.solve(K, K.gradient(y), damping=1, method=method, rank=16)
        assert max(downloads) <= (256**2 if method == "low_rank" else 32**2), method
        downloads.clear()


def test_running_out_of_memory_names_the_budget(xp, monkeypatch):
    K = gnopt.gauss_newton(mlp(5, 3), xp.ones((4, 5)))
    monkeypatch.setattr("gnopt.solvers.direct.factorized", lambda *_, **__: xp.empty(1 << 50))
    with pytest.raises(gnopt.BudgetError, match="allocat.*; lower max_bytes$"):
        gnopt.solve(K, xp.ones(18), damping=1, method="direct")
    monkeypatch.setattr(K.jacobian, "gram_product", lambda _: xp.empty(1 << 50))
    with pytest.raises(gnopt.BudgetError, match="allocat.*; lower memory_budget$"):
        gnopt.solve(K, xp.ones(18), damping=1, method="cg")


@pytest.mark.parametrize("setup", ["sys.modules['cupy'] = None", "os.environ['CUDA_VISIBLE_DEVICES'] = ''"])
def test_a_missing_gpu_is_an_error(setup, tmp_path):
    code = (
        f"import os, sys; {setup}; from gnopt.cli.main import main; sys.exit(main(['demo', "
        "'--device', 'cuda']))"
    )
    result = python("-c", code, cwd=tmp_path, check=False)
    assert result.returncode == 1
    assert "a GPU was asked for" in result.stderr
    assert "'cuda12' or 'cuda13' extra" in result.stderr
    assert not list(tmp_path.iterdir())


def test_the_flag_turns_skips_into_failures():
    tests = [
        "-m",
        "pytest",
        "-m",
        "gpu",
        "tests/contract/test_kernels.py",
        "-k",
        "nan",
        "-p",
        "no:cacheprovider",
    ]
    assert "1 skipped" in python(*tests, CUDA_VISIBLE_DEVICES="").stdout
    assert "1 error" in python(*tests, "--require-gpu", CUDA_VISIBLE_DEVICES="", check=False).stdout


def test_the_commands(xp, rng, tmp_path):
    pytest.importorskip("pydantic")
    from gnopt.cli.main import main

    np.save(tmp_path / "X.npy", rng.random((30, 5)))
    np.save(tmp_path / "y.npy", rng.integers(3, size=30))
    (tmp_path / "e.toml").write_text(EXPERIMENT)
    (tmp_path / "r.csv").write_text("".join(f"u{k % 5},i{k // 5},{k % 3}\n" for k in range(20)))
    (tmp_path / "f.toml").write_text(
        'output = "out"\nfactorization = {ratings = "r.csv", rank = 1, regularization = 1}'
    )
    for command, file, result, *more in [
        ("train", "e.toml", "loss"),
        ("train", "f.toml", "loss"),
        ("jacobian", "e.toml", "store_bytes"),
        ("solve", "e.toml", "iterations", "--set", "solve.from_store=true"),
        ("spectrum", "e.toml", "eigenvalues"),
    ]:
        records = []
        for device in ("cuda", "cpu"):
            assert (
                main(
                    [
                        command,
                        str(tmp_path / file),
                        "--device",
                        device,
                        "--set",
                        f"output={file}{device}",
                        *more,
                    ]
                )
                == 0
            )
            records.append(json.loads((tmp_path / f"{file}{device}" / "run.json").read_text()))
        assert [record["device"] for record in records] == ["cuda", "cpu"]
        assert records[0]["results"][result] == pytest.approx(records[1]["results"][result], rel=1e-5)


def test_ranks_take_a_device_each(xp, tmp_path):
    kind = "standin" if xp is MODULES["cupy"] else "gpu"
    python(Path(__file__).with_name("on_every_rank.py"), kind, ranks=2)


@pytest.mark.parametrize("axis", [1, -1])
def test_a_softmax_at_each_token_stays_on_the_device(xp, axis, rng):
    loss = gnopt.losses.TokenCrossEntropy(axis, True, class_weights=rng.random(4), label_smoothing=0.1)
    given = (
        rng.standard_normal((3, 4, 4)),
        rng.choice([-100, 0, 3], (3, 4)),
        rng.standard_normal((2, 16, 3)),
    )

    def results(logits, labels, tangents):
        root = loss.root(logits, loss.checked_targets(labels, logits.shape))
        images = [root.apply_transpose(root.apply(tangents)), root.hessian_product(tangents)]
        return [loss.value(logits, labels), loss.gradient(logits, labels), *images]

    for found, expected in zip(results(*map(xp.asarray, given)), results(*given), strict=True):
        np.testing.assert_allclose(found.get(), expected, atol=1e-12)


@pytest.mark.parametrize("kind", ["empirical", "sampled"])
@pytest.mark.parametrize("loss", ["cross_entropy", "binary_cross_entropy", "squared"])
def test_a_fisher_is_the_same_on_the_device(xp, kind, loss, rng):
    net, X, y = mlp(2, 3, 3), rng.standard_normal((5, 2)), np.eye(3)[[0, 1, 2, 2, 0]]
    if loss == "cross_entropy":
        y = np.array([0, -100, 2, 2, 0])
    expected = gnopt.fisher(net, X, loss, y=y, kind=kind)[:, :]
    K = gnopt.fisher(net, xp.asarray(X), loss, y=xp.asarray(y), kind=kind)
    np.testing.assert_allclose(K[:, :].get(), expected, atol=1e-12)
    np.testing.assert_allclose((K @ xp.eye(len(expected))).get(), expected, atol=1e-12)
