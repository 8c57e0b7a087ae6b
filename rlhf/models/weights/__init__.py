"""Which weights train, in what precision they are kept, and on which device."""
