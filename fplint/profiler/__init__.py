"""From a model and its inputs to a verified precision plan."""
