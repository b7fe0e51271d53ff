"""What a trained network's curvature says about its predictions.

``posterior`` gives error bars, and ``influence`` the effect of each training sample. Both use ``inverse``.
"""
