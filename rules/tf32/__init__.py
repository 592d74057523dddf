"""FP1xx: TF32 policy."""
