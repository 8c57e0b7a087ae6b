"""From a file, a folder or the Hub to rows."""
