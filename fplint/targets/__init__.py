"""The code that runs a command line's TARGET."""
