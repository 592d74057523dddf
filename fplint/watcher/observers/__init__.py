"""Observers of single torch calls. They are given only the steps that are looked at, and loads and merges."""
