"""Serves findings and fixes to editors over the Language Server Protocol."""
