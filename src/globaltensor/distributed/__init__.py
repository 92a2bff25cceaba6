"""Holds ``launch``, which starts a job with OneFlow's command line."""
