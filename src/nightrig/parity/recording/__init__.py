"""Records the operator calls of a program, and checks each on a device. See docs/recording.md."""
