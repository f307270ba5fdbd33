"""Holds the pytest plugins that shipped suites load. Stored locks name these modules, so keep their names."""
