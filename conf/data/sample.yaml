# 7,000 images of Fashion-MNIST that ship in the package.
_target_: classlab.data.sources.sample
name: sample
