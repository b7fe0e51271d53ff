"""A hierarchical approximation that reads K only through blocks and is always positive definite.

Think of K as a covariance. In each node of a binary tree, a few indices, the skeleton s, stand in for the
rest r: x_r = T·x_s + e, with the regression T = K_rs·K_ss⁻¹. The error e is taken as independent of
everything else, with its true covariance, the Schur complement S = K_rr − T·K_sr. The skeletons of two
siblings make their parent's indices. This model is semidefinite, whatever the skeletons are, and λ plays no
part in it, so a new λ only repeats the elimination.

``survey`` looks at K, and ``method`` sets the aim. ``ordering`` makes the leaves by ``distances``, and
``compression`` goes up from them. It chooses the skeletons by ``coupling``, on samples that favour a node's
``neighbours``. ``reach`` tells where samples will not do, and ``weights`` how much each index counts.
Where a regression on a skeleton stalls, ``splits`` has an interpolation to take its place.
``tree`` holds the result, ``elimination`` factorises it, and ``arrays`` lays it out for a file.
``owners`` divides the nodes between ranks, and ``sweeps`` passes vectors between those.

Yu, Levitt, Reiz and Biros, "Geometry-oblivious FMM for compressing dense SPD matrices", 2017.
Chen, Reiz, Yu, Bungartz and Biros, "Fast approximation of the Gauss-Newton Hessian matrix for the multilayer
perceptron", 2021.
"""
