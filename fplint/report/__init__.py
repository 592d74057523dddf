"""Render results as text, JSON, SARIF and HTML."""
