# Min-IP where a key must tell seq_len - 1 queries a count up to bits // seq_len. seq_len=3, bits=9
_target_: minrank.Transcript
