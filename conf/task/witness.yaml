# Min-IP on a small family with a nearly tight proven bound. seq_len=3, bits=24 (a multiple of 4)
_target_: minrank.Witness
causal: false  # put the query last, and hide later positions
