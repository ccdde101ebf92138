# Kernel attention whose tokens talk only through quantised sketches. rank counts features
defaults:
  - kernel

_target_: minrank.Sketch
channel_bits: 3  # bits for each number in a sketch, up to 16
values: 2  # a head's sketch holds rank x values numbers
normalise: false  # true also sends a normaliser of rank numbers, and divides by it
