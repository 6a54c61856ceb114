_target_: classlab.data.sources.public
name: cifar100
repo: uoft-cs/cifar100
torchvision: CIFAR100
label: fine_label
