"""The limits on the source's structure that import-linter cannot state."""

import grimp

from tests.support import PROJECT


def test_no_import_circle_has_more_than_five_files():
    graph = grimp.build_graph("moorage", cache_dir=None)  # It counts imports for typing, and those in functions.
    imported = {module: graph.find_upstream_modules(module) for module in graph.modules}
    circles = {
        frozenset([module, *(other for other in others if module in imported[other])])
        for module, others in imported.items()
    }
    assert [sorted(circle) for circle in circles if len(circle) > 5] == []


def test_the_engine_has_at_most_eight_loose_files():
    files = sorted(file.name for file in (PROJECT / "src/moorage/engine").glob("*.py"))
    assert 0 < len(files) <= 8, files
