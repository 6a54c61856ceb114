shift: 0.0625
