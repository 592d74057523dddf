"""A profile as text, JSON and HTML."""
