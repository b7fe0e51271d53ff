"""The Kronecker and last-layer posteriors beside laplace-torch's: seconds to fit, and ms to predict an image.

The error is the median one of the variances, against the full posterior of the same parameters.
"""

import argparse

import numpy as np
from laplace_peer import FORMS, LaplaceTorch, own_posterior
from peers import torch_module
from workloads import describe_machine, timed, workload

import gnopt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("name", choices=["wide", "LeNet", "classifier", "million"])
parser.add_argument("--dtype", default="float32")
parser.add_argument("--samples", type=int, default=10_000)
parser.add_argument("--exact", type=int, default=2, help="images for the error of all layers' variances")
arguments = parser.parse_args()

describe_machine()
net, X, y, loss = workload(arguments.name, arguments.samples, arguments.dtype)
module = torch_module(net)
test_images = workload(arguments.name, 1000, arguments.dtype, part="t10k").X

for form, (subset, _, _) in FORMS.items():
    images = test_images
    exact = np.zeros((0, 10))
    if subset == "all":
        images = test_images[:25]
        if arguments.exact:
            exact = gnopt.laplace(net, X, y, loss).variance(images[: arguments.exact], rtol=1e-3)
    else:
        exact = own_posterior(net, X, y, "last-layer full").variance(images)

    sides = [
        ("laplace-torch", LaplaceTorch, module),
        ("network", own_posterior, net),
        ("module", own_posterior, module),
    ]
    for side, fit, model in sides:
        fit(model, X, y, form).covariance(images)  # Kernels are compiled or loaded at their first use.
        posterior, fit_seconds = timed(fit, model, X, y, form)
        covariances, seconds = timed(posterior.covariance, images)
        line = f"{form:22}{side:14} fit {fit_seconds:7.3f} s, predict {1000 * seconds / len(images):7.3f} ms"
        if len(exact):
            errors = abs(covariances.diagonal(axis1=1, axis2=2)[: len(exact)] / exact - 1)
            line += f", error {np.median(errors):.2%}"
        print(line, flush=True)
        del posterior
