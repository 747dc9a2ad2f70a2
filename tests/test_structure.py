"""The shape of the package, beyond the layers that import-linter holds."""

import graphlib
import re
from collections import Counter
from pathlib import Path

import grimp

import mstar

MODULES = [path for path in Path(mstar.__file__).parent.rglob("*.py") if path.stem != "__init__"]


def test_no_files_import_each_other_in_a_cycle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("mstar", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > len(MODULES)


def test_no_folder_has_more_than_16_modules():
    sizes = Counter(path.parent for path in MODULES)
    assert {folder: size for folder, size in sizes.items() if size > 16} == {}


def test_no_family_names_another_familys_loader():
    """import-linter does not see the modules that `lazy` imports."""
    root = Path(mstar.__file__).parent / "model"
    for path in root.rglob("*.py"):
        named = re.findall(r'"mstar\.model\.(\w+)', path.read_text())
        assert set(named) <= {"common", path.relative_to(root).parts[0]}, path
