"""The influence of the 10,000 samples of "wide" on each of 100 test images, beside kronfluence.

kronfluence needs no torchvision: pip install --no-deps kronfluence accelerate einconv einops opt-einsum
"""

import tempfile

import numpy as np
import torch
from kronfluence import Analyzer, ScoreArguments, Task, prepare_model
from peers import torch_module
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset
from workloads import describe_machine, timed, workload

import gnopt

DAMPING = 1e-4
SEPARATE_SOLVES = 3
BATCH_SIZE = 500

TRAIN = workload("wide")
TEST = workload("wide", 100, part="t10k")


class Classification(Task):
    def compute_train_loss(self, batch, model, sample=False):
        inputs, labels = batch
        logits = model(inputs)
        if sample:
            labels = torch.multinomial(logits.detach().softmax(1), 1).flatten()
        return cross_entropy(logits, labels, reduction="sum")

    def compute_measurement(self, batch, model):
        return self.compute_train_loss(batch, model)


def by_kronfluence():
    """Its scores are gᵀ(K + λI)⁻¹g′, with its default form, the eigenvalue-corrected Kronecker one."""
    torch.manual_seed(0)
    train, test = (TensorDataset(torch.tensor(work.X), torch.tensor(work.y).long()) for work in (TRAIN, TEST))
    task = Classification()
    module = prepare_model(torch_module(TRAIN.net), task)
    with tempfile.TemporaryDirectory() as folder:
        analyzer = Analyzer("wide", module, task, cpu=True, disable_tqdm=True, output_dir=folder)
        analyzer.fit_all_factors("factors", train, BATCH_SIZE)
        options = ScoreArguments(damping_factor=DAMPING)
        analyzer.compute_pairwise_scores(
            "scores", "factors", test, train, len(test), BATCH_SIZE, score_args=options
        )
        scores = analyzer.load_pairwise_scores("scores")["all_modules"]
    return -scores.numpy().T / len(train)


def by_gnopt(approximation):
    options = {"loss": TRAIN.loss, "damping": DAMPING, "each": True, "approximation": approximation}
    return gnopt.influence(TRAIN.net, TRAIN.X, TRAIN.y, TEST.X, TEST.y, **options)


def seconds_of_one_solve():
    K = gnopt.gauss_newton(TRAIN.net, TRAIN.X, TRAIN.loss)
    times = []
    for i in range(SEPARATE_SOLVES):
        gradient = gnopt.gauss_newton(TRAIN.net, TEST.X[[i]], TRAIN.loss).gradient(TEST.y[[i]])
        times.append(timed(gnopt.solve, K, gradient, damping=DAMPING)[1])
    return np.median(times)


def report(name, found, seconds, exact):
    values = np.asarray(found)
    errors = np.linalg.norm(values - exact, axis=0) / np.linalg.norm(exact, axis=0)
    tops = [np.argsort(-abs(table), axis=0)[:10].T for table in (values, exact)]
    shared = np.mean([len(np.intersect1d(own, true)) for own, true in zip(*tops, strict=True)])
    print(
        f"{name:12}{seconds:6.1f} s; error {np.sqrt(np.mean(errors**2)):.0%}, "
        f"reported {getattr(found, 'error', np.nan):.0%}; {shared:.1f} of the top 10",
        flush=True,
    )


def compare_approximations(exact):
    for form in ("sampled", "kronecker"):
        report(form, *timed(by_gnopt, form), exact)
    report("kronfluence", *timed(by_kronfluence), exact)


if __name__ == "__main__":
    describe_machine()
    print(f"100 separate solves would take {100 * seconds_of_one_solve():.0f} s", flush=True)
    exact, seconds = timed(by_gnopt, "full")
    print(f"{'full':12}{seconds:6.1f} s", flush=True)
    compare_approximations(exact)
