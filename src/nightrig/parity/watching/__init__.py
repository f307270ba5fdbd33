"""The part of `nightrig explain` that runs inside the job. docs/explaining.md describes the method."""
