"""Turns a lock into an image or an environment. Both are made by the same steps, from cached wheels."""
