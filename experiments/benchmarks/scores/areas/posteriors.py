"""The Kronecker and last-layer posteriors, beside laplace-torch's."""

import numpy as np
from laplace_peer import FORMS, LaplaceTorch, own_posterior

from scores.contest import Contest, require_at_most
from scores.models import MAIN_MODELS, classifier
from scores.rows import row

TEST_SAMPLES = {"all": 10, "last_layer": 500}

LARGEST_GAP = 0.5
"""The two Kronecker forms differ: gnopt's has corrected eigenvalues, and keeps a bias with its weights."""


def are_alike(own, peer):
    ratios = own.diagonal(axis1=1, axis2=2) / peer.diagonal(axis1=1, axis2=2)
    require_at_most(np.median(abs(np.log(ratios))), LARGEST_GAP, "the log ratio of the variances")


def add_rows(form):
    def sides(case):
        model = classifier(case)
        return (
            model,
            lambda: own_posterior(model.given, model.X, model.y, form),
            lambda: LaplaceTorch(model.module, model.X, model.y, form),
        )

    @row(f"{form} fit", MAIN_MODELS)
    def fit(case):
        model, own, peer = sides(case)

        def check(*posteriors):
            are_alike(*(posterior.covariance(model.X[:2]) for posterior in posteriors))

        return Contest(own, {"laplace-torch": peer}, check, model.note)

    @row(f"{form} covariances", MAIN_MODELS)
    def covariances(case):
        model, *fits = sides(case)
        own, peer = (fit() for fit in fits)
        X = model.X[: TEST_SAMPLES[FORMS[form][0]]]
        return Contest(
            lambda: own.covariance(X), {"laplace-torch": lambda: peer.covariance(X)}, are_alike, model.note
        )


for name in FORMS:
    add_rows(name)
