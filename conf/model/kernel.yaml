# Normalised kernel attention, linear in the length. rank counts a head's expanded features
defaults:
  - softmax

_target_: minrank.KernelAttention
features: learned  # learned, elu, relu, performer, cosformer, taylor, hedgehog, dpfp, signed or signed_normalised
key_size: null  # for performer: the size of queries and keys before expansion; null is the token's
rolls: 1  # for dpfp: the number of rotations
