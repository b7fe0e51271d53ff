"""The "wide" network's variances for 1,000 test images from a sample of rows, beside exact ones for a few."""

import numpy as np
from workloads import describe_machine, median_time, peak_megabytes, timed, workload

import gnopt

describe_machine()
work = workload("wide")
images = workload("wide", 1000, part="t10k").X

K = work.matrix().in_float64()
vector = np.ones(K.shape[0])
product_seconds = median_time(lambda: K @ vector, rounds=3)
print(f"a float64 product: {1000 * product_seconds:.0f} ms")


def variances(form, count):
    posterior = gnopt.laplace(work.net, work.X, work.y, work.loss, approximation=form)
    return posterior, posterior.variance(images[:count])


(posterior, sampled), seconds = timed(variances, "sampled", 1000)
products = seconds / product_seconds
print(f"sampled, 1,000 images: {seconds:.1f} s or {products:.0f} products, peak {peak_megabytes():.0f} MB")
error, seconds = timed(posterior.check, images, count=48)
print(f"its check: {seconds:.1f} s, {error!r}", flush=True)

for count in (1, 10):
    (_, exact), seconds = timed(variances, "full", count)
    errors = abs(sampled[:count] / exact - 1)
    print(
        f"exact, {count} images: {seconds:.1f} s; the sampled form's median error there is "
        f"{np.median(errors):.2%}, and its worst {errors.max():.1%}",
        flush=True,
    )
