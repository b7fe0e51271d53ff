"""``gnopt scaling``: ``study`` chooses the solves, ``timing`` measures each, and ``results`` shows them."""

from gnopt.cli.scaling.study import checked_plan, scaling

__all__ = ["checked_plan", "scaling"]
