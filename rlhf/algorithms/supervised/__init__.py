"""The methods that pass over a fixed data set, one to a file."""
