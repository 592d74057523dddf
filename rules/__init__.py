"""Holds the lint rules, one in each file, with a folder for each family."""
