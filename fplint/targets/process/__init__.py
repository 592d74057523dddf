"""Setting this process up for the user's code, and putting it back afterwards."""
