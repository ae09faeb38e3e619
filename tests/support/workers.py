"""A pytest plugin that keeps each folder of tests on one xdist worker, so that its servers start only once."""

from xdist.scheduler import LoadScopeScheduling

# They start first, so that neither worker is left with a long folder at the end.
SLOW_FOLDERS = ("kubernetes", "host", "server")


def folder_of(nodeid):
    return nodeid.removeprefix("tests/").partition("::")[0].partition("/")[0]


class ByFolder(LoadScopeScheduling):
    def _split_scope(self, nodeid):
        return folder_of(nodeid)


def pytest_xdist_make_scheduler(config, log):
    return ByFolder(config, log)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: folder_of(item.nodeid) not in SLOW_FOLDERS)
