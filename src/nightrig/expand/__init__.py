"""The expand stage: a matrix and a choice become jobs. It reads no file and uses no network."""
