"""systemd's notification protocol. Does nothing outside systemd."""

import asyncio
import os
import socket
from contextlib import suppress


def notify(**fields: object) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        message = "\n".join(f"{name}={' '.join(str(value).split())}" for name, value in fields.items())
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as channel:
            channel.sendto(message.encode(), "\0" + address[1:] if address.startswith("@") else address)


async def feed_watchdog() -> None:
    """From the event loop: a long statement does not stop it, and a frozen process does."""
    if microseconds := int(os.environ.get("WATCHDOG_USEC", "0")):
        while True:
            notify(WATCHDOG=1)
            await asyncio.sleep(microseconds / 4_000_000)
