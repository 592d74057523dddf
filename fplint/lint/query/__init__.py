"""Answers the questions that several rules ask of a trace. What one rule alone needs is in that rule's file."""
