"""How much each training sample moves a result, in ``influence``, or its own loss, in ``self_influence``."""
