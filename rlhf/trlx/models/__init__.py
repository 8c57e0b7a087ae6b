"""trlx's method configs, under the names that scripts import."""
