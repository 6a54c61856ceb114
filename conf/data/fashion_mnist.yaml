_target_: classlab.data.sources.public
name: fashion_mnist
repo: zalando-datasets/fashion_mnist
torchvision: FashionMNIST
