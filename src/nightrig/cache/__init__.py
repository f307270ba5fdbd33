"""Each wheel and source is fetched once, and kept under its content hash."""

from nightrig.cache.cache import Cache

__all__ = ["Cache"]
