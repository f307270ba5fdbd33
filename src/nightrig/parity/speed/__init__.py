"""Times models and operators, and compares them with a reference. See docs/speed.md."""
