"""Searching for the cheapest plan whose measured error, or score, is good enough."""
