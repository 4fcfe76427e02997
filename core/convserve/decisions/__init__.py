"""Answers to act on: the rule that gives each a decision, and the fitting of its cuts."""
