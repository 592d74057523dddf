"""Render the linter's findings in each output format."""
