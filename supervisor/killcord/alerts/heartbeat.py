"""Fetches a URL while the supervisor lives, so that an outside monitor notices when it does not."""

import asyncio
import socket
import time

from killcord.alerts.errands import FailedError, Post


class Heartbeat:
    name = "heartbeat"

    def __init__(self, post: Post) -> None:
        self.post = post
        self._due_at = 0.0

    def is_due(self) -> bool:
        """A job that is over in a moment still beats once."""
        return time.monotonic() >= self._due_at and not (self.post.is_ending and self._due_at)

    async def run(self) -> None:
        settings = self.post.config.alerts
        self._due_at = time.monotonic() + settings.heartbeat_every
        if await asyncio.to_thread(self._supervisor_answers):
            try:
                await asyncio.to_thread(beat, settings.heartbeat_url)
            except FailedError:
                self._due_at = time.monotonic()
                raise

    def _supervisor_answers(self) -> bool:
        """A frozen one still accepts connections. Any line gets a reply from one that works."""
        if not (info := self.post.folder.supervisor()):
            return False
        try:
            with socket.socket(socket.AF_UNIX) as sock:
                sock.settimeout(5)
                sock.connect(info.socket)
                sock.sendall(b"{}\n")
                return bool(sock.recv(1))
        except OSError:
            return False


def beat(url: str) -> None:
    """Whoever has the URL can fake a beat, so no error quotes it."""
    import http.client
    import urllib.error
    import urllib.request

    try:
        urllib.request.urlopen(urllib.request.Request(url, headers={"User-Agent": "killcord"}), timeout=5).close()
    except urllib.error.HTTPError as error:
        raise FailedError(f"the monitor answered {error.code}. Check `heartbeat_url`") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = getattr(getattr(error, "reason", error), "strerror", None) or type(error).__name__
        raise FailedError(f"cannot reach the monitor ({cause}). Check `heartbeat_url`") from None
