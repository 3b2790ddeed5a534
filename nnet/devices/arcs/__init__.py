"""Sums over the arcs of a graph: the one sparse command, which chain training needs."""
