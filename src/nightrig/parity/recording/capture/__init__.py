"""Runs inside the recorded program, whose interpreter need have nothing but torch.

`startup/sitecustomize.py` loads this folder under a private name, so its modules import each other
relatively and import nothing else of nightrig.
"""
