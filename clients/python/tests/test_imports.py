import ast
import graphlib
from pathlib import Path

import weightsync

ROOT = Path(weightsync.__file__).parent


def imported(path):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            for name in [node.module] if node.module else [each.name for each in node.names]:
                yield path.parents[node.level - 1].joinpath(*name.split(".")).with_suffix(".py")


def test_imports_point_one_way_between_files_and_between_subpackages():
    files = {path: set(imported(path)) for path in ROOT.rglob("*.py")}
    rooms = {}
    for path, others in files.items():
        room, *its = (each.relative_to(ROOT).parts[0] for each in (path, *others))
        rooms.setdefault(room, set()).update(set(its) - {room})
    for graph in (files, rooms):
        assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)
