"""`repro`, `bisect` and `debug`: more attempts at the lock of a job that has already run."""
