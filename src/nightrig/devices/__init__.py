"""Finds this host's chips, checks that they fit a job, and leases them."""
