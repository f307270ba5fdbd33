"""The operator sweep: which operators, which samples of them, and what each check does."""
