"""Sphinx extensions that run examples."""
