"""Set this process up for the user's code."""
