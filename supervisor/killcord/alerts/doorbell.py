"""Runs `on_answer`. The agent's text reaches it only as JSON on its standard input."""

import os
import subprocess
import tempfile

from killcord import protocol
from killcord.alerts.errands import FailedError, Post
from killcord.alerts.questions import as_facts
from killcord.config.schema import Config

_MAX_LOG_BYTES = 1 << 20


class Doorbell:
    name = "on_answer"

    def __init__(self, post: Post) -> None:
        self.post, self.log = post, post.folder.file("alerts", "on_answer.log")
        self._running: list[subprocess.Popen[bytes]] = []

    def is_due(self) -> bool:
        return bool(self.post.outbox.bells) or any(it.poll() is not None for it in self._running)

    async def run(self) -> None:
        for process in [it for it in self._running if it.poll() is not None]:
            self._running.remove(process)
            if process.returncode:
                self.post.warnings["on_answer"] = f"on_answer exited with status {process.returncode}. See {self.log}."
        if self.post.outbox.bells:
            self._ring()
            del self.post.outbox.bells[0]
            self.post.save()

    def _ring(self) -> None:
        """It is not waited for: it may well be `killcord run`, and last for hours."""
        folder, config, question = self.post.folder, self.post.config, self.post.outbox.bells[0]
        env = {name: value for name, value in os.environ.items() if name != "KILLCORD_SOCKET"}
        env |= {"KILLCORD_AGENT": config.name, "KILLCORD_APPROVAL": question.id, "KILLCORD_STATUS": question.status}
        command = config.approval.on_answer
        try:
            with tempfile.TemporaryFile(dir=os.path.dirname(self.log)) as facts, open(self.log, "ab") as log:
                if log.tell() > _MAX_LOG_BYTES:
                    log.truncate(0)
                facts.write(protocol.encode(as_facts(folder, config.name, question)) + b"\n")
                facts.seek(0)
                self._running.append(
                    subprocess.Popen(
                        command,
                        stdin=facts,
                        stdout=log,
                        stderr=log,
                        cwd=workdir(config),
                        env=env,
                        start_new_session=True,
                    )
                )
        except OSError as error:
            raise FailedError(f"cannot run {command[0]}: {error.strerror}. Check `on_answer`", lasting=True) from None


def workdir(config: Config) -> str | None:
    """Like any path in a config, the command starts at the file's folder."""
    return os.path.dirname(config.file) or None
