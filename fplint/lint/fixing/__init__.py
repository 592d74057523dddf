"""Lets rules describe fixes, and turns those into edits."""
