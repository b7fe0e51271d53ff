"""The parts of scoreboard.py. To add a row, see ``rows.row``."""
