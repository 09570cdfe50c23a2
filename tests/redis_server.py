"""A real redis-server on loopback, and a relay through which a host's link to it can be cut."""

import contextlib
import shutil
import socket
import subprocess
import threading
from pathlib import Path

import redis

from rig import need, wait_for


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class RedisServer:
    def __init__(self, folder, conf=""):
        need(shutil.which("redis-server"), "redis-server is not installed")
        self.folder, self.port = Path(folder), free_port()
        self.folder.mkdir(exist_ok=True)
        self.path = str(self.folder / "redis.sock")
        self.url = f"redis://127.0.0.1:{self.port}"
        basics = f'bind 127.0.0.1\nport {self.port}\nsave ""\nunixsocket {self.path}\n'
        (self.folder / "redis.conf").write_text(basics + conf)
        self.client = redis.Redis(unix_socket_path=self.path, retry=None)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """It holds what `client.save()` last wrote, or nothing."""
        argv = [shutil.which("redis-server"), "redis.conf"]
        self.process = subprocess.Popen(argv, cwd=self.folder, env={}, stdout=subprocess.DEVNULL)
        wait_for(self._answers, "redis-server")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        assert self.process.poll() is None, "redis-server exited"
        try:
            return self.client.ping()
        except redis.ConnectionError as error:
            return isinstance(error, redis.AuthenticationError)


class Relay:
    def __init__(self, port):
        self.port, self.is_cut, self.drops_replies, self.sockets = port, False, False, []
        self.cut_after = None  # Bytes of a request that reaches the store just as the link goes.
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.is_cut = True
        while self.sockets:
            with contextlib.suppress(OSError):
                self.sockets.pop().shutdown(socket.SHUT_RDWR)

    def mend(self):
        self.is_cut, self.drops_replies, self.cut_after = False, False, None

    def _accept(self):
        while True:
            near, _ = self.listener.accept()
            try:
                if self.is_cut:
                    raise ConnectionError
                far = socket.create_connection(("127.0.0.1", self.port))
            except OSError:
                near.close()
                continue
            self.sockets += [near, far]
            for ends in ((near, far, False), (far, near, True)):
                threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, carries_replies):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                is_last = not carries_replies and self.cut_after and self.cut_after in data
                self.drops_replies |= bool(is_last)
                if not (carries_replies and self.drops_replies):
                    sink.sendall(data)
                if is_last:
                    self.cut()
            sink.shutdown(socket.SHUT_RDWR)
