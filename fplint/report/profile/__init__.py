"""Render a profile as text, JSON and HTML."""
