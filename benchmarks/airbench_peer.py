"""airbench94 (Keller Jordan, 2024), as its package runs it, on the files in ./cifar10. Prints one JSON line."""

import json

import airbench

model = airbench.train94(verbose=False)
print(json.dumps({"accuracy": airbench.evaluate(model, airbench.CifarLoader("cifar10", train=False), tta_level=2)}))
