"""`classlab train --help`. Hydra's own takes twice as long, because it copies its repository for each group."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from classlab.files import CONF

USAGE = """\
Train an image classifier.

  python train.py model=lenet5                    one run (the same as: classlab train ...)
  python train.py experiment=lenet5_cifar10       a whole recipe
  python train.py -m optimizer.lr=1e-3,1e-4       a sweep
  python train.py resume=RUN_DIR                  continue a run
  python train.py --cfg job model=resnet18        list every setting
  python train.py --config-dir DIR model=mine     add your own YAML files

Choose with GROUP=OPTION, and change a setting with KEY=VALUE.
"""


def usage(config_dirs: Sequence[Path]) -> str:
    options = defaultdict(set)
    for folder in (CONF, *config_dirs):
        for path in folder.glob("*/**/*.yaml"):
            if (group := path.parent.relative_to(folder)).parts[0] != "hydra":
                options[group.as_posix()].add(path.stem)
    return "\n".join([USAGE, *(f"{group}: {', '.join(sorted(options[group]))}" for group in sorted(options))])
