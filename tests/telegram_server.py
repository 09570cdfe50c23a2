"""A stand-in for the Telegram Bot API on loopback, as strict as the documented one, with faults to order.

Any other path takes whatever is sent to it, for webhooks and heartbeats.
"""

import email
import itertools
import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

OWNER = 4242
_JSON_FIELDS = {"chat_id", "message_id", "offset", "timeout", "limit", "entities", "reply_markup", "allowed_updates"}


class ApiError(Exception):
    def __init__(self, code, description, **parameters):
        self.code = code
        self.body = {"ok": False, "error_code": code, "description": description}
        self.body |= {"parameters": parameters} if parameters else {}


def units(text):
    return len(text.encode("utf-16-le")) // 2


class TelegramServer:
    def __init__(self, chat=OWNER):
        self.chat = chat
        self.bot = {"id": 700_000_000 + os.getpid(), "is_bot": True, "first_name": "Bot", "username": "test_bot"}
        self.token = f"{self.bot['id']}:AA{os.urandom(17).hex()}"
        self.messages = []  # What the bot sent, as edited since.
        self.calls = []  # (method, fields), failed ones too.
        self.toasts = []
        self.updates = []  # Those not yet confirmed.
        self.hooks = []  # (path, body)
        self.faults = {}  # By method or path: ApiErrors, or functions of the fields, each for one call.
        self.down = False
        self.webhook = False
        self.polling = 0
        self._allowed = None
        self._ids, self._update_ids = itertools.count(1), itertools.count(5000)
        self._poller = None
        self._changed = threading.Condition()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"api": self}))
        self._http.handle_error = lambda *_: None  # Clients are killed in mid-call.
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()
        with self._changed:
            self._poller = None
            self._changed.notify_all()

    def settings(self, folder):
        """Writes a token file, and returns the [telegram] table for it."""
        (folder / "token").write_text(self.token + "\n")
        return f'[telegram]\nchat_id = {self.chat}\ntoken_file = "{folder}/token"\napi_url = "{self.url}"\n'

    def texts(self, containing=""):
        return [it["text"] for it in self.messages if containing in it.get("text", "") and "text" in it]

    def count(self, method):
        return sum(called == method for called, _ in self.calls)

    # What people do

    def say(self, text, *, user=OWNER, chat=None, reply_to=None, age=0, **more):
        message = self._message(chat or self.chat, _person(user), text=text, **more)
        message["date"] -= age
        self._push("message", message | ({"reply_to_message": dict(reply_to)} if reply_to else {}))

    def press(self, message, label, *, user=OWNER, data=None, age=0):
        """`data` forges what no button holds."""
        data = data or next(it["callback_data"] for it in buttons(message) if label in it["text"])
        press = {"id": str(time.time() - age), "from": _person(user), "chat_instance": "1", "data": data}
        self._push("callback_query", press | {"message": dict(message)})

    def _push(self, kind, content):
        with self._changed:
            if self._allowed is None or kind in self._allowed:
                self.updates.append({"update_id": next(self._update_ids), kind: content})
            self._changed.notify_all()

    def _message(self, chat, sender, **content):
        named = {"type": "private", "first_name": "Owner"} if chat > 0 else {"type": "supergroup", "title": "Ops"}
        head = {"message_id": next(self._ids), "date": int(time.time()), "chat": {"id": chat} | named, "from": sender}
        return head | content

    # The API

    def call(self, token, method, fields):
        self.calls.append((method, fields))
        if token != self.token:
            raise ApiError(401, "Unauthorized")
        self.misbehave(method, fields)
        if not hasattr(self, f"_{method}"):
            raise ApiError(404, "Not Found")
        if fields.get("chat_id", self.chat) != self.chat:
            raise ApiError(400, "Bad Request: chat not found")
        with self._changed:
            return getattr(self, f"_{method}")(fields)

    def misbehave(self, name, fields):
        if self.faults.get(name):
            if isinstance(fault := self.faults[name].pop(0), ApiError):
                raise fault
            fault(fields)

    def _getMe(self, fields):
        return self.bot

    def _getUpdates(self, fields):
        if self.webhook:
            raise ApiError(409, "Conflict: can't use getUpdates method while webhook is active")
        self._allowed = fields.get("allowed_updates", self._allowed)
        self._poller = me = object()
        self._changed.notify_all()
        self.updates[:] = [
            it
            for it in self.updates
            if it["update_id"] >= fields.get("offset", 0)
            and not ("callback_query" in it and _age(it["callback_query"]["id"]) > 150)
        ]
        self.polling += 1
        self._changed.wait_for(lambda: self.updates or self._poller is not me, min(50, fields.get("timeout", 0)))
        self.polling -= 1
        if self._poller is not me:
            raise ApiError(409, "Conflict: terminated by other getUpdates request")
        return self.updates[: fields.get("limit", 100)]

    def _sendMessage(self, fields):
        self.messages.append(self._message(self.chat, self.bot, **_content(fields)))
        return self.messages[-1]

    def _sendDocument(self, fields):
        name, data = fields["document"]
        document = {"file_id": "f", "file_unique_id": "u", "file_name": name}
        message = self._message(self.chat, self.bot, document=document, caption=fields.get("caption", ""))
        self.messages.append(message | {"data": data.decode()})
        return message

    def _editMessageText(self, fields):
        if not (message := next((it for it in self.messages if it["message_id"] == fields["message_id"]), None)):
            raise ApiError(400, "Bad Request: message to edit not found")
        if (content := _content(fields)).items() <= message.items():
            raise ApiError(400, "Bad Request: message is not modified")
        message.update(content)
        return message

    def _answerCallbackQuery(self, fields):
        if _age(fields["callback_query_id"]) > 15:
            raise ApiError(400, "Bad Request: query is too old and response timeout expired or query ID is invalid")
        if units(fields.get("text", "")) > 200:
            raise ApiError(400, "Bad Request: MESSAGE_TOO_LONG")
        self.toasts.append(fields.get("text", ""))
        return True


def buttons(message):
    return [button for row in message.get("reply_markup", {}).get("inline_keyboard", []) for button in row]


def _person(user):
    return {"id": user, "is_bot": False, "first_name": f"User {user}"}


def _age(press_id):
    return time.time() - float(press_id)


def _content(fields):
    text, entities = fields.get("text", ""), fields.get("entities", [])
    if not 0 < units(text) <= 4096:
        raise ApiError(400, f"Bad Request: message {'is too long' if text else 'text is empty'}")
    if any(it["offset"] + it["length"] > units(text) for it in entities):
        raise ApiError(400, "Bad Request: can't parse entities")
    if not all(0 < len(it["callback_data"].encode()) <= 64 for it in buttons(fields)):
        raise ApiError(400, "Bad Request: BUTTON_DATA_INVALID")
    return {
        "text": text,
        "entities": entities,
        "reply_markup": {"inline_keyboard": []} | fields.get("reply_markup", {}),
    }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.api.down:
            self.api.calls.append(("dropped", {}))
            return
        try:
            if self.path.startswith("/bot"):
                token, _, method = self.path.removeprefix("/bot").partition("/")
                result = self.api.call(token, method, self._fields(body))
            else:
                self.api.misbehave(self.path, {})
                result = self.api.hooks.append((self.path, body.decode()))
            code, reply = 200, {"ok": True, "result": result}
        except ApiError as error:
            code, reply = error.code, error.body
        data = json.dumps(reply).encode()
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST

    def _fields(self, body):
        kind = self.headers.get("Content-Type", "")
        if kind.startswith("multipart"):
            fields = {}
            for part in email.message_from_bytes(f"Content-Type: {kind}\r\n\r\n".encode() + body).get_payload():
                name, data = part.get_param("name", header="content-disposition"), part.get_payload(decode=True)
                fields[name] = (part.get_filename(), data) if part.get_filename() else data.decode()
        else:
            fields = dict(parse_qsl(body.decode()))
        return {name: json.loads(value) if name in _JSON_FIELDS else value for name, value in fields.items()}

    def log_message(self, *_):
        pass
