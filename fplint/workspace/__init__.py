"""Turns files into findings: discovery, settings, rules, baseline and cache."""
