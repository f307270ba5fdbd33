"""Times models and operators beside a reference. See docs/speed.md."""
