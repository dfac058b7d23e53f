import pytest


@pytest.fixture(params=["mysql", "mysql8"])
def origin(request, scratch):
    return scratch(request.param)


@pytest.fixture
def mirrored(origin, scratch, follow):
    """Runs statements at the source, and returns a service that has loaded the outcome."""

    def make(*statements, target="postgresql", **service):
        origin.run(*statements)
        made = follow(origin, scratch(target), **service)
        made.copy()
        return made

    return make
