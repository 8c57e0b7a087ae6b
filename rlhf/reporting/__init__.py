"""What a run shows and leaves behind: console, run folder, trackers, report, model card and the Hub."""
