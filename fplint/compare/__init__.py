"""Tell a bug from rounding: `results` pairs tensors up, `distance` measures a pair and `verdict` judges it."""
