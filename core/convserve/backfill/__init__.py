"""Classifying any number of files into a table that a kill cannot spoil."""
