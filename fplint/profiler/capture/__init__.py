"""Recording one call of a model as an FX graph, and replaying that graph."""
