"""Turn a command line's TARGET into a model and its batches."""
