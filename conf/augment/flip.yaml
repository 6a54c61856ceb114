hflip: 0.5
