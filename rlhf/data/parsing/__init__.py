"""Parses rows into records, for each layout that data sets use."""
