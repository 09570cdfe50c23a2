import pytest
from hypothesis import HealthCheck, settings

from rig import Rig

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as made:
        yield made
