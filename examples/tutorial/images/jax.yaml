# The built-in profile `jax`, with two changes.
extends: jax
backend: {path: backend}  # Build the backend from this folder,
releases: []              # and never take a release of it from PyPI.
