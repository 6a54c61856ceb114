hflip: 0.5
shift: 0.04
