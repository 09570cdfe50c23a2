"""Launch agents and daemons, after launchd.plist(5) and launchctl(1)."""

import os
import re
import shlex
import time
from html import escape
from pathlib import Path

from killcord.errors import KillcordError
from killcord.service.manager import Manager, call, fill
from killcord.service.plan import Plan

_NOT_LOADED = (3, 113)
_IN_PROGRESS = 36
_STILL_UNLOADING = 5
_PROTECTED_FOLDERS = ("Desktop", "Documents", "Downloads")


class Launchd(Manager):
    @property
    def paths(self) -> list[Path]:
        folder = Path("/Library/LaunchDaemons") if self.system else Path.home() / "Library/LaunchAgents"
        return [folder / f"{self._label}.plist"]

    def render(self, plan: Plan) -> dict[Path, str]:
        variables = plan.environment | plan.private_environment
        text = fill(
            "launchd",
            "job.plist" if plan.every_s else "agent.plist",
            mark=plan.mark,
            label=self._label,
            command="\n".join(f"    <string>{_xml(word)}</string>" for word in plan.argv),
            workdir=_xml(plan.workdir),
            environment="\n".join(f"    <key>{k}</key><string>{_xml(v)}</string>" for k, v in variables.items()),
            user=f"  <key>UserName</key><string>{_xml(plan.user)}</string>" if plan.user else "",
            stop_timeout=plan.stop_timeout_s,
            every=plan.every_s,
            log=_xml(str(self._log)),
        )
        return {self.paths[0]: text}

    def start(self, plan: Plan) -> None:
        self._log.parent.mkdir(parents=True, exist_ok=True)  # launchd makes the file, but not its folder.
        self._launchctl("enable", f"{self._domain}/{self._label}")
        # `bootout` returns before the old job has gone, and until then `bootstrap` fails.
        bootstrap = ("bootstrap", self._domain, str(self.paths[0]))
        deadline = time.monotonic() + plan.stop_timeout_s
        while self._launchctl(*bootstrap, accept=(_STILL_UNLOADING,) if time.monotonic() < deadline else ()):
            time.sleep(0.25)

    def stop(self) -> None:
        self._launchctl("bootout", f"{self._domain}/{self._label}", accept=(*_NOT_LOADED, _IN_PROGRESS))

    def refresh(self) -> None:
        """launchd reads a file as it loads it, so this only makes sure that the domain is there."""
        self._launchctl("print", self._domain)

    def advice(self, plan: Plan) -> list[str]:
        lines = [f"Its output: tail -f {shlex.quote(str(self._log))}"]
        if not self.system:
            lines.append("It runs only while you are logged in. To start it at boot, use sudo and --system.")
        used = [Path(path) for path in (plan.workdir, plan.state_dir, plan.argv[0])]
        for name in _PROTECTED_FOLDERS:
            if any(path.is_relative_to(Path.home() / name) for path in used):
                lines.append(f"macOS may keep a service out of ~/{name}. If it does not start, move it elsewhere.")
        return lines

    @property
    def _label(self) -> str:
        return f"killcord.{self.name}"

    @property
    def _domain(self) -> str:
        return "system" if self.system else f"gui/{os.getuid()}"

    @property
    def _log(self) -> Path:
        return Path.home() / "Library/Logs" / f"{self._label}.log"

    def _launchctl(self, *args: str, accept: tuple[int, ...] = ()) -> int:
        fix = f"Check the file with `plutil {shlex.quote(str(self.paths[0]))}`."
        fix += " A launch agent also needs you logged in at the screen; otherwise use --system." * (not self.system)
        return call("launchctl", *args, fix=fix, accept=accept)


def _xml(text: str) -> str:
    if re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]", text):
        raise KillcordError("a path, argument or variable holds a control character, which a plist cannot. Remove it.")
    return escape(text, quote=False).replace("\r", "&#13;")
