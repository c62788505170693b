"""Package indexes: listings, static metadata, downloads and credentials."""
