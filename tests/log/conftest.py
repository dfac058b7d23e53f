import uuid

import pytest

from tests.log.follower import Follower, drop_slots
from tests.rig import Rig


@pytest.fixture
def origins(scratch):
    """Makes a source, whose slots are dropped after the test."""
    made = []
    yield lambda server="postgresql": made.append(scratch(server)) or made[-1]
    for origin in made:
        drop_slots(origin)


@pytest.fixture(params=["postgresql", "postgresql18"])
def origin(request, origins):
    return origins(request.param)


@pytest.fixture
def follow(tmp_path, origins):
    """Makes a service that follows a log, to be driven step by step. Options are those of `Rig.log_service`."""
    made = []

    def make(origin, target=None, systems=None, kafka=None, settings=None, **service):
        rig = Rig(tmp_path / f"follow{uuid.uuid4().hex[:6]}", kafka)
        rig.configure(**(settings or {}))
        rig.systems(source=origin, target=target or "sqlite:///unused.db", **(systems or {}))
        rig.log_service(**service)
        made.append(Follower(rig, origin, target))
        return made[-1]

    yield make
    for one in made:
        one.close()
