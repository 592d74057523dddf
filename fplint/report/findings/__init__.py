"""The linter's findings, in each output format."""
