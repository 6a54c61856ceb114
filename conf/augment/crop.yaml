hflip: 0.5
crop_area: 0.6
