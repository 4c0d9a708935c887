"""Exact inference in a conditional random field over a given forest."""
