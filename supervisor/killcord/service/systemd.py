"""User and system units. Each setting has its own escapes: see systemd.syntax(7) and systemd.exec(5)."""

import getpass
import os
import re
import shlex
from pathlib import Path

from killcord.errors import KillcordError
from killcord.service.manager import Manager, call, fill
from killcord.service.plan import Plan


class Systemd(Manager):
    @property
    def paths(self) -> list[Path]:
        config = os.environ.get("XDG_CONFIG_HOME", "")
        own = Path(config if os.path.isabs(config) else os.path.expanduser("~/.config"), "systemd/user")
        folder = Path("/etc/systemd/system") if self.system else own
        stem = "killcord-" + self.name.replace("@", ":")  # An @ would make it the instance of a template.
        return [folder / f"{stem}.{suffix}" for suffix in ("service", "timer", "env")]

    def render(self, plan: Plan) -> dict[Path, str]:
        service, timer, env_file = self.paths
        settings = [f"User={plan.user}"] if plan.user else []
        settings += [f"Environment={_word(f'{name}={value}')}" for name, value in plan.environment.items()]
        if plan.private_environment:  # Not in the unit, whose Environment= any user can ask systemd for.
            settings.append("EnvironmentFile=" + _path(re.sub(r"[\\*?\[]", r"\\\g<0>", str(env_file))))
        ordering = ["Wants=network-online.target", "After=network-online.target"]
        ordering.append(f"RequiresMountsFor={_word(plan.state_dir)}")  # Or the lock could be missed at boot.
        values = {
            "mark": plan.mark,
            "name": plan.name,
            "unit": "\n".join(ordering) if self.system else "",
            "command": _command(plan.argv),
            "workdir": _path(plan.workdir),
            "environment": "\n".join(settings),
            "stop_timeout": plan.stop_timeout_s,
            "target": "multi-user.target" if self.system else "default.target",
            "every": plan.every_s,
        }
        files = {service: fill("systemd", "job.service" if plan.every_s else "agent.service", **values)}
        if plan.every_s:
            files[timer] = fill("systemd", "job.timer", **values)
        if plan.private_environment:
            lines = [_assignment(*variable) for variable in plan.private_environment.items()]
            files[env_file] = "\n".join([f"# {plan.mark}", *lines, ""])
        return files

    def is_private(self, path: Path, plan: Plan) -> bool:
        return path.suffix == ".env"

    def start(self, plan: Plan) -> None:
        fix = f"It is installed, and systemd keeps trying. See why with: {self._log_command}"
        self._systemctl("enable", "--now", self.paths[1 if plan.every_s else 0].name, fix=fix)

    def stop(self) -> None:
        service, timer, _ = self.paths
        for unit in filter(Path.exists, (timer, service)):
            self._systemctl("stop", unit.name, accept=(5,))  # 5: it was not loaded.
            self._systemctl("reset-failed", unit.name, accept=(1,))  # 1: the same.
            self._systemctl("disable", unit.name)

    def refresh(self) -> None:
        self._systemctl("daemon-reload")

    def advice(self, plan: Plan) -> list[str]:
        lines = [f"Its output: {self._log_command}"]
        if not self.system and not os.path.exists(f"/var/lib/systemd/linger/{getpass.getuser()}"):
            lines.append("It stops when you log out. To keep it running, and start it at boot: loginctl enable-linger")
        return lines

    @property
    def _log_command(self) -> str:
        return shlex.join(["journalctl", "--unit" if self.system else "--user-unit", self.paths[0].name])

    def _systemctl(self, *args: str, fix: str = "", accept: tuple[int, ...] = ()) -> None:
        unreachable = (
            "If systemd does not run here, have this machine's service manager start `killcord run --service`."
            if self.system
            else "A user service needs a real login, not su or sudo. Log in as this user, or use --system."
        )
        call("systemctl", *["--user"] * (not self.system), *args, fix=fix or unreachable, accept=accept)


def _word(text: str) -> str:
    """One item of a list."""
    if re.fullmatch(r"[\w@+=:,./-]+", text, re.ASCII):
        return text
    escaped = re.sub(r'["\\]', r"\\\g<0>", text).replace("%", "%%")
    return '"' + re.sub(r"[\x00-\x1f\x7f]", lambda found: f"\\x{ord(found[0]):02x}", escaped) + '"'


def _command(argv: list[str]) -> str:
    # A program's own path may not hold these, however it is escaped. Its arguments may.
    prefix = ["/usr/bin/env"] if re.search(r"""["'\\$\x00-\x1f\x7f]""", argv[0]) else []
    return " ".join(_word(word.replace("$", "$$")) for word in prefix + argv)


def _path(path: str) -> str:
    """A setting that is one path, which takes no quotes and no escapes."""
    if re.search(r"[\x00-\x1f]", path):
        raise KillcordError(f"systemd cannot take {path!r}, which holds a control character. Rename that folder.")
    # At the end of a line, a space would be dropped and a backslash would join the next line on.
    return path.replace("%", "%%") + "/" * path.endswith((" ", "\\"))


def _assignment(name: str, value: str) -> str:
    return name + '="' + re.sub(r'["\\`$]', r"\\\g<0>", value) + '"'
