"""The training stack: `fit`, its Lightning modules and training step, DDP and checkpoint state."""

import sys
from importlib import import_module

from orchestrator.startup import defer_imports

# Lightning imports torchmetrics, which spends over a second on importing these names.
_UNUSED_IMPORTS = {
    "scipy.signal": ["hamming"],
    "torchvision": ["transforms"],
    "torchvision.models": ["resnet50", "vgg16", "VGG16_Weights"],
}


def import_training_stack() -> None:
    """Import `fit`, and with it PyTorch and Lightning, which takes several seconds.

    Callers use this to overlap the import with other work, such as decoding images.
    """
    with defer_imports({} if "torchmetrics" in sys.modules else _UNUSED_IMPORTS):
        import_module("orchestrator.training.fit")
