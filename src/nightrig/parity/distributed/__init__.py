"""Checks collectives and a DDP step on several chips, by value. See docs/distributed.md."""
