"""Searching for the fastest plan whose measured error is within the budget."""
