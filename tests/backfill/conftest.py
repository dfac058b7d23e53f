from tests.log.conftest import follow, origins

__all__ = ["follow", "origins"]
