"""Define the one exception that fplint raises on purpose."""


class FplintError(ValueError):
    """fplint could not do the job. The message names the cause and says what to do."""
