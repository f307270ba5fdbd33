"""The commands that run a recorded job again: `repro`, `bisect` and `debug`."""
