"""`minrank predict`: the rank from the data alone."""
