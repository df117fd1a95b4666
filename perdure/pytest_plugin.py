"""The `simulation` fixture. pytest loads this wherever Perdure is installed, so it imports little."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from perdure.testing import Simulation


@pytest.fixture
def simulation() -> Iterator[Callable[..., "Simulation"]]:
    """`simulation(app)` gives a `Simulation`, which is closed after the test."""
    from perdure.testing import Simulation

    made: list[Simulation] = []

    def make(*args: Any, **options: Any) -> Simulation:
        made.append(Simulation(*args, **options))
        return made[-1]

    yield make
    for each in made:
        each._close()
