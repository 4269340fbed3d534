import subprocess
import sys

import pytest

DEFERRED_SCIPY_SCRIPT = """
from orchestrator.startup import defer_imports, enable_fast_startup

enable_fast_startup()
with defer_imports({{"scipy.signal": ["hamming"]}}):
    import scipy.signal
    assert not hasattr(scipy.signal, "__file__")
    {statement}
import scipy.signal
print(scipy.signal.convolve([1, 2], [1, 1]), hasattr(scipy.signal, "__file__"))
"""


def run_script(script):
    return subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()


@pytest.mark.parametrize(
    "statement", ["pass", "from scipy.signal import butter", "import scipy.signal.windows"]
)
def test_deferred_module_works_inside_and_after_block(statement):
    assert run_script(DEFERRED_SCIPY_SCRIPT.format(statement=statement)) == ["[1 3 2] True"]


def test_training_stack_loads_deferred_modules_only_on_use():
    lines = run_script("""
import sys
from orchestrator.startup import enable_fast_startup
from orchestrator.training import import_training_stack

enable_fast_startup()
import_training_stack()
import orchestrator.sweeps.importance
print({"scipy.signal", "torchvision", "sklearn"} & set(sys.modules))
metric = sys.modules["torchmetrics.functional.image.arniqa"]
print(type(metric.transforms.Resize(2)).__name__, type(metric.resnet50()).__name__)
""")
    assert lines == ["set()", "Resize ResNet"]


def test_python_api_caller_gets_no_placeholders():
    lines = run_script("""
from orchestrator.startup import defer_imports

with defer_imports({"colorsys": ["rgb_to_hsv"]}):
    from colorsys import rgb_to_hsv
print(type(rgb_to_hsv).__name__)
""")
    assert lines == ["function"]
