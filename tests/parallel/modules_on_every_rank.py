"""Run by test_ranks.py on two ranks. However a module's data reach the ranks, K is the serial one."""

import itertools
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from mpi4py import MPI
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler, TensorDataset

import gnopt
from gnopt.optimize.eigenbasis.descent import Descent
from tests.nn import module_zoo as zoo
from tests.oracles import assert_close

comm = MPI.COMM_WORLD
rng = np.random.default_rng(0)


def matrix(model, data, **options):
    return gnopt.gauss_newton(model, data, "cross_entropy", comm=comm, **options)


def oracle(make):
    model, data = zoo.built(make)
    return zoo.dense_matrix(model, data, zoo.token_loss(make, data) if make in zoo.TOKEN_MODELS else None)


def check(K, dense, rtol):
    v = rng.standard_normal(len(dense)).astype(K.dtype)
    rows, cols = rng.integers(len(dense), size=(2, 5))
    assert_close(K @ v, dense @ v, rtol)
    assert_close(K.diagonal(), dense.diagonal(), rtol)
    assert abs(K.block(rows, cols) - dense[np.ix_(rows, cols)]).max() <= rtol * dense.max()
    damping = dense.trace() / 10
    x = gnopt.solve(K, v, damping=damping, rtol=1e-4).x
    assert np.linalg.norm(dense @ x + damping * x - v) <= 1.1e-4 * np.linalg.norm(v)


MODELS = [zoo.bert, zoo.gpt2, zoo.t5, zoo.vit, zoo.resnet, zoo.unet, zoo.lstm, zoo.two_inputs, zoo.lora]
oracles = {}
for computed in comm.allgather({make: oracle(make) for make in MODELS[comm.rank :: comm.size]}):
    oracles.update(computed)

for make in MODELS:
    model, data = zoo.built(make)
    # In float32 both ranks pass all the batches. In float64 each passes its own, which may be none.
    check(matrix(model, data), oracles[make], 1e-4)
    K = matrix(model.double(), data[comm.rank :: comm.size])
    check(K, oracles[make], 1e-5 if K.rounding > 1e-10 else 1e-10)

# An odd number of samples, of which two are equal.
net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh(), torch.nn.Linear(2, 3)).double()
X = torch.randn(6, 2, dtype=torch.float64)[[0, 1, 2, 3, 4, 0, 5]]
y = torch.tensor([0, 1, 2, 1, 0, 0, 2])
dense = zoo.dense_matrix(net, [(X, y)])
samples = TensorDataset(X, y)
serial = gnopt.gauss_newton(net, X, "cross_entropy", y=y)


def shuffled(seed):
    return DataLoader(samples, 2, sampler=SubsetRandomSampler(range(7), torch.Generator().manual_seed(seed)))


for data in (
    samples,
    X.roll(comm.rank, 0),
    shuffled(0),
    shuffled(comm.rank),
    DataLoader(samples, 2, sampler=DistributedSampler(samples, comm.size, comm.rank)),
):
    K = matrix(net, data)
    assert sorted(comm.allgather(K.objective.data.sample_count)) == [3, 4]
    assert K.origin() == serial.origin()
    assert_close(K[:, :], dense)

own = matrix(net, DataLoader(samples, 2, shuffle=True)).objective.data.whole()
assert_close(np.concatenate(comm.allgather(own.inputs.arrays[0])), X.numpy(), 0)

# A mean divides by the class weights of all ranks, and the two equal samples draw apart on any ranks.
class_weights = torch.tensor([0.5, 2, 3]).double()
weighted = zoo.dense_matrix(
    net, [(X, y)], lambda f: torch.nn.functional.cross_entropy(f[0], y, class_weights)
)
for model in (net, gnopt.from_torch(net, X)):
    for cut in (0, 2):
        mine = [slice(cut), slice(cut, None)][comm.rank]
        for loss in (torch.nn.CrossEntropyLoss(class_weights), zoo.DoubledCrossEntropy(class_weights)):
            K = gnopt.gauss_newton(model, X[mine], loss, y=y[mine], comm=comm)
            assert_close(K[:, :], weighted * getattr(loss, "factor", 1))
            for kind in ("empirical", "sampled"):
                alone = gnopt.fisher(model, X.flip(0), loss, y=y.flip(0), kind=kind)
                assert_close(
                    gnopt.fisher(model, X[mine], loss, y=y[mine], kind=kind, comm=comm)[:, :], alone[:, :]
                )

with pytest.raises(gnopt.InputError, match="on rank 1: .* one-shot"):
    matrix(net, iter([X]) if comm.rank else [X])
with pytest.raises(gnopt.InputError, match="some ranks have targets"):
    matrix(net, X, y=y if comm.rank else None)

# Whatever takes a network takes a module. Rank 0 has no samples, and files pass between numbers of ranks.
folder = Path(sys.argv[1])
model, data = zoo.built(zoo.two_inputs)
model.double()
own = data if comm.rank else []
K = matrix(model, own)
v = rng.standard_normal(K.shape[0])
H = gnopt.hessian(model, own, "cross_entropy", comm=comm)
assert_close(H @ v, gnopt.hessian(model, data, "cross_entropy") @ v)
gnopt.write_jacobian(K, folder / "store")
assert_close(gnopt.open_jacobian(folder / "store") @ v, oracles[zoo.two_inputs] @ v, 1e-6)

own = [(X, y)] if comm.rank else []
options = {"loss": "cross_entropy", "max_iterations": 2}
run = gnopt.train(net, own, validation=own, checkpoint=folder / "checkpoint", comm=comm, **options)
assert run.loss == pytest.approx(gnopt.train(net, X, y, **options).loss)
gnopt.laplace(net, own, "cross_entropy", comm=comm).save(folder / "posterior")
expected = gnopt.laplace(net, X, y, "cross_entropy").variance(X)
for ranks in (None, comm):
    assert_close(
        gnopt.load_posterior(folder / "posterior", module=run.network, comm=ranks).variance(X), expected
    )
harm = gnopt.influence(net, own, X, y, loss="cross_entropy", damping=1, comm=comm)
assert_close(
    torch.cat(comm.allgather(harm)), gnopt.influence(net, X, y, X, y, loss="cross_entropy", damping=1)
)

# Training in epochs


def trained(module, data, y=None, ranks=comm, **options):
    run = gnopt.train(module, data, y, "cross_entropy", epochs=3, comm=ranks, **options)
    return torch.cat([value.ravel() for value in run.network.state_dict().values()]).numpy(), run


torch.manual_seed(0)
features = torch.randn(25, 4, dtype=torch.float64)
classes = (features[:, 0] > 0).long()
samples = TensorDataset(features, classes)
plain = torch.nn.Sequential(torch.nn.Linear(4, 2)).double()
noisy = torch.nn.Sequential(plain[0], torch.nn.BatchNorm1d(2), torch.nn.Dropout(0.2)).double()
shuffling = DataLoader(samples, 8, shuffle=True)


def gradients_seen(data, ranks):
    """With a negligible rate, so that the steps' rounding does not grow."""
    with mock.patch.object(Descent, "step", autospec=True, side_effect=Descent.step) as step:
        trained(plain, data, ranks=ranks, batch_size=8, rate=1e-12)
    return np.array(
        [[*call.args[1][0].ravel().tolist(), float(call.args[2])] for call in step.call_args_list]
    )


for data in (samples, shuffling):  # With no dropout and no batch statistics, the batches are the serial ones.
    assert_close(gradients_seen(data, comm), gradients_seen(data, None), 1e-9)

distributed = DataLoader(samples, 4, sampler=DistributedSampler(samples, comm.size, comm.rank))
for data in (samples, shuffling, distributed, list(DataLoader(samples, 8)) if comm.rank else []):
    values, run = trained(noisy, data, validation=distributed)
    assert all(np.array_equal(values, theirs) for theirs in comm.allgather(values))
    assert run.network[1].running_mean.all()
    expected = torch.nn.functional.cross_entropy(run.network(features), classes).item()
    assert run.history[-1].validation == pytest.approx(expected, rel=1e-10)

path = folder / "epochs.safetensors"
calls = itertools.count()
_, part = trained(noisy, distributed, checkpoint=path, interrupt=lambda: next(calls) >= 1)
resumed, whole = trained(noisy, distributed, checkpoint=path)
assert len(part.history) < len(whole.history)
assert np.array_equal(resumed, trained(noisy, distributed)[0])

masks = []
noisy[2].register_forward_hook(lambda part, _, out: masks.extend([out == 0] * part.training))
trained(noisy, DataLoader(samples, 24, drop_last=True))
assert not torch.equal(*comm.allgather(torch.cat(masks))[:2])
print("finished")
