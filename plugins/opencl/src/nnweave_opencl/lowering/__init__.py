"""From a graph to kernels: the operator table, packing, and the choice of tiles."""
