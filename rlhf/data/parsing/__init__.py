"""From rows to records, in each layout that data sets use."""
