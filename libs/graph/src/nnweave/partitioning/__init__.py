"""The algorithms that divide a graph among backends, of which they know only the `targets`."""
