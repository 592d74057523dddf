"""Running torch code at a chosen precision."""
