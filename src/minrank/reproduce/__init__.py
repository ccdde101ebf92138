"""`minrank reproduce`: published claims, measured."""
