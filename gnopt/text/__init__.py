"""Tables in text files, as people save them. What could be read in two ways is refused, with its setting.

``streams`` decodes a file, ``rows`` splits it into cells, ``table`` finds its header, ``numbers`` converts
the cells, and ``columns`` gives them to a network. ``survey`` makes the checks that take a pass over the
whole table, among them ``totals``.
"""
