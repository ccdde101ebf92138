"""`minrank certify` and `minrank verify`: proven bounds."""
