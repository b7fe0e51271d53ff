"""From a raw table to predictions.

``learning`` decides what each column is, and ``samples`` makes the rows into arrays. ``search`` chooses the
weight decay on held-out rows, ``training`` fits all the rows, and ``model`` predicts with error bars.
"""
