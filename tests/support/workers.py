"""A pytest plugin that keeps each directory of tests on one xdist worker, so that its servers start only once."""

from xdist.scheduler import LoadScopeScheduling

# They start first, so that neither worker is left with a long directory at the end.
SLOW_DIRECTORIES = ("kubernetes", "host", "server")


def directory_of(nodeid):
    return nodeid.removeprefix("tests/").partition("::")[0].partition("/")[0]


class ByDirectory(LoadScopeScheduling):
    def _split_scope(self, nodeid):
        return directory_of(nodeid)


def pytest_xdist_make_scheduler(config, log):
    return ByDirectory(config, log)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: directory_of(item.nodeid) not in SLOW_DIRECTORIES)
