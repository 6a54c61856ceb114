hflip: 0.5
crop_area: 0.5
brightness: 0.3
contrast: 0.3
saturation: 0.3
greyscale: 0.1
erase: 0.25
