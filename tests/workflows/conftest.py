import pytest


@pytest.fixture(params=["warm", "replayed"])
def rig(rig, request):
    """With no cache, the run is loaded at every wake and its code replayed from the top at every step."""
    if request.param == "replayed":
        rig.settings["cache_size"] = 0
    return rig
