"""`minrank find`: the smallest rank, with few runs."""
