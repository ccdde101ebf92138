# Linear attention whose memory fades at a learned rate
_target_: decay_mixer.DecayMixer
heads: 2
first_decay: 0.9  # the fraction of its memory that a head keeps at each token, before training
