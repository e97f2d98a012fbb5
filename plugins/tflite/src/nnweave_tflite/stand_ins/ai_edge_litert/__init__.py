"""nnweave as LiteRT's `interpreter`. Other modules come from the real package, if installed."""

import pkgutil

__path__ = pkgutil.extend_path(__path__, __name__)
__version__ = "2.5.1"
"""The release whose interface this follows."""
