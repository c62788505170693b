"""The cache, addressed by content, and safe unpacking."""
