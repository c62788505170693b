"""Importing other tools' files as a manifest, and exporting a lock in their formats."""
