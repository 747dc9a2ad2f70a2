import pytest

from tests.playground.browser import chromium
from tests.support.engines import engine_for


@pytest.fixture(scope="package")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
async def studio():
    async with engine_for("tests.toys.studio:Studio", "tiny") as engine:
        yield engine
