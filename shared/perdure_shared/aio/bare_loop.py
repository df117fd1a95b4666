"""What an event loop with no I/O needs in order to run tasks. A workflow's loop is one, and so is the simulator's."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NoReturn

from perdure_shared.errors import PerdureError


class BareLoop(asyncio.AbstractEventLoop):
    NO_IO: ClassVar[str]

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Enter it outside any task: since Python 3.14 only one can be current."""
        outer = asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        try:
            yield
        finally:
            asyncio._set_running_loop(outer)

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def get_debug(self) -> bool:
        return False

    def get_task_factory(self) -> None:
        return None

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False

    def refuse(self) -> NoReturn:
        raise PerdureError(self.NO_IO, code="invalid")


def _refuse(loop: BareLoop, *args: Any, **kwargs: Any) -> NoReturn:
    loop.refuse()


for _name in vars(asyncio.AbstractEventLoop):
    if not _name.startswith("_") and _name not in vars(BareLoop):
        setattr(BareLoop, _name, _refuse)
