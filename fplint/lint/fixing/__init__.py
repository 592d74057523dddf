"""Fixes: how rules describe them, and how they become edits."""
