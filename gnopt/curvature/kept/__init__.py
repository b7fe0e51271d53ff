"""What K keeps so that an entry costs only the layers and the units that it asks for.

A column of A is a sensitivity G times an input a, summed over the layer's uses (``curvature.factors``). All
the sensitivities take a number for each unit, use, sample and row of L, which is often too many to keep.
So each layer is kept in the smallest of three forms:

    columns         Its columns of A themselves. For a layer with few weights and many uses.
    sensitivities   G and a.
    link            a, and the *slopes* s of the steps from each of its results to an input of the next layer.

A link needs those steps to keep the results apart, as activations and pooling do. Let result i feed input
f(i) of a next layer with weight W and sensitivities G′. Then

    G[i] = s[i]·Σₖ W[k, f(i)]·G′[k].

That has no row of L until G′, which may come from a link in turn. For a few units it is cheapest as a forward
pass of the columns f(i) of W, and for many as a reverse pass. After a ReLU, a slope is one bit.

``links`` finds the links, ``plan`` chooses the forms, ``reading`` fills them for one panel, ``arrays`` holds
them compactly, ``run`` makes columns of A from them, and ``store`` keeps as many runs as the budget allows.
"""
