"""The methods that train on a fixed data set, one per file."""
