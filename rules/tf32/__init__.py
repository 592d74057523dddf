"""The FP1xx rules check the TF32 policy."""
