"""This package holds the functions that `import fplint` offers and that no lower package holds whole."""
