"""`minrank shrink`: a pretrained model with a smaller key-value cache, saved as a folder."""
