"""From a command line's TARGET to a model and its batches."""
