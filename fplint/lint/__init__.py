"""From source and rules to findings and fixes."""
