"""Hazards: what goes wrong at one place in a run, with the layer, the line and the number."""
