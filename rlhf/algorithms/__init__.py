"""The maths as pure functions, and one small file per training method."""
