"""Calls the stages in order. Only this package and the command line know more than one of them."""
