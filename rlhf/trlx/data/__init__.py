"""trlx's config classes, under the names that scripts import."""
