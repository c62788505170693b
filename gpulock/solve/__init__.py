"""Solving one target. No I/O happens here: a `Catalog` of listings and metadata is passed in."""
