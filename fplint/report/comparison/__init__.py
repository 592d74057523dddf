"""Render a comparison: `words` holds what is said, and `text`, `html` and `data` lay it out."""
