"""Defines the frozen values that pass between the stages, and the formats in which they are stored."""
