"""File -> rows -> records -> tokens, and the order in which a run draws them."""
