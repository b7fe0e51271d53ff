import numpy as np
import pytest

import gnopt
from gnopt import nn
from tests.oracles import assert_close, dense_jacobian, mlp

X = np.random.default_rng(0).standard_normal((1500, 5))


def stored(folder, net, loss="squared"):
    gnopt.write_jacobian(gnopt.gauss_newton(net, X, loss), folder / "store")
    return folder / "store"


@pytest.mark.parametrize("bias", [False, True])
def test_the_layout(tmp_path, bias):
    net = mlp(5, 6, 4, bias=bias, last=nn.ReLU, seed=2 * bias)
    J = dense_jacobian(net, X).reshape(6000, -1)
    columns = [
        net.index(layer, out, j)
        for layer, outs, ins in [(0, 6, 5), (2, 4, 6)]
        for j in range(ins)
        for out in range(outs)
    ]
    J = J[J.any(axis=1)][:, columns]
    for _ in range(2):
        paths = gnopt.export_hmlp(stored(tmp_path, net), tmp_path / "hmlp" / "J", drop_biases=bias)
    assert (
        [path.name for path in paths]
        == ["J0", "J2048"]
        == sorted(path.name for path in paths[0].parent.iterdir())
    )
    found = np.vstack([np.fromfile(path, np.float32).reshape(2048, 54, order="F") for path in paths])
    assert_close(found, np.pad(J, ((0, 4096 - len(J)), (0, 0))), 1e-6)


@pytest.mark.parametrize(
    ("net", "loss", "message"),
    [(mlp(5, 2), "squared", "set drop_biases"), (mlp(5, 2, bias=False), "cross_entropy", "squared loss")],
)
def test_what_the_layout_cannot_hold(tmp_path, net, loss, message):
    with pytest.raises(gnopt.InputError, match=message):
        gnopt.export_hmlp(stored(tmp_path, net, loss), tmp_path / "J")


@pytest.mark.parametrize("name", ["J0", "J2048", "J4096"])
def test_other_files_are_neither_replaced_nor_adopted(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(gnopt.InputError, match=f"{name} exists"):
        gnopt.export_hmlp(stored(tmp_path, mlp(5, 2, bias=False)), tmp_path / "J")
    assert {path.name: path.read_text() for path in tmp_path.glob("J*")} == {name: "mine"}
