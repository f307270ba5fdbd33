"""Fetches each wheel and source once, and keeps it under its content hash."""

from nightrig.cache.cache import Cache

__all__ = ["Cache"]
