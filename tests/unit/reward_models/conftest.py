import asyncio

import pytest


@pytest.fixture
def waits(monkeypatch):
    """The judge's waits, which take no time."""
    found, sleep = [], asyncio.sleep

    async def note(seconds):
        found.extend([seconds] * bool(seconds))
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", note)
    return found
