"""FP5xx: formulas that fail even in float32."""
