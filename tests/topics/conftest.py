import uuid

import pytest

from tests.direct import Direct
from tests.rig import Rig


class Reader(Direct):
    """A service that reads topics, driven step by step."""

    def restart(self):
        if hasattr(self, "source"):
            self.source.close()
        super().restart()

    def drain(self):
        """A new consumer, which cannot take an earlier end of a partition for its present one."""
        self.restart()
        self.source.is_awaited = True
        while (outcome := self.poll()).again or outcome.entry or outcome.held:
            pass
        return outcome

    def close(self):
        self.source.close()
        super().close()


@pytest.fixture
def reader(tmp_path, kafka):
    """Options are those of `Rig.topic_service`."""
    made = []

    def make(topic, target, settings=None, systems=None, **service):
        rig = Rig(tmp_path / uuid.uuid4().hex[:6], kafka)
        rig.configure(**(settings or {}))
        rig.systems(target=target, **(systems or {}))
        rig.topic_service(topic, **service)
        made.append(Reader(rig))
        return made[-1]

    yield make
    for one in made:
        one.close()
