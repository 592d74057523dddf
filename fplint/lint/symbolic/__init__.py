"""Defines the symbolic values and events that make up a trace, and the state in which they are recorded."""
