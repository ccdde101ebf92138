"""The rank from X and Y alone, with no sweep."""
