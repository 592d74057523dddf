"""From files to findings: discovery, settings, rules, baseline and cache."""
