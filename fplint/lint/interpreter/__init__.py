"""Runs a file once on symbolic values, to say what each of its expressions is.

`driver.interpret` leaves a trace: every tensor operation and every event, in order, each with its operands and the
context that it ran in. Calls into libraries go to `stubs/`. Whatever cannot be decided stays unknown.
"""
