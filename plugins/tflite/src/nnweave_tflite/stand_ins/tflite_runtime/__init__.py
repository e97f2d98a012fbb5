"""nnweave as the `interpreter` of LiteRT's earlier package."""

__version__ = "2.14.0"
"""Its last release."""
