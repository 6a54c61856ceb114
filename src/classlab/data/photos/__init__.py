"""A user's own images, from a folder or a table."""
