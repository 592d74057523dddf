"""Reads what the other files of a project say about one file: its callers, and the precision that its models run in.

libcst is too slow to parse a whole project for the sake of one file. So each file gets an outline from Python's own
parser, which lists its definitions, what they refer to, and where a model is cast or run under autocast. Nothing here
reads a file: `neighbours.Neighbours` is what the workspace has to provide.
"""
