"""The Laplace posterior: its predictions, its noise and prior, and its file. Start at ``laplace``."""
