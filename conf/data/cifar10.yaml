_target_: classlab.data.sources.public
name: cifar10
repo: uoft-cs/cifar10
torchvision: CIFAR10
