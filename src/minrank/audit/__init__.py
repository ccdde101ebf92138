"""`minrank audit`: the ranks of a pretrained model's heads, and what truncating them costs."""
