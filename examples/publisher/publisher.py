"""Publishes one post, once, after a person approves it. With --crash it dies just after the blog takes the post."""

import os
import signal
import sys
from pathlib import Path

import agent_shim

BLOG = Path("blog.txt")  # Stands for a real site: one post a line.
POST = "Version 2.0 is out."


def publish():
    with BLOG.open("a") as blog:
        print(POST, file=blog)
    if "--crash" in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL)
    return find()


def find():
    """Where the post is, or False if it is certainly not there."""
    posts = BLOG.read_text().splitlines() if BLOG.exists() else []
    return POST in posts and f"{BLOG}, line {posts.index(POST) + 1}"


try:
    place = agent_shim.once("publish", {"text": POST}, key="release-2.0", do=publish, check=find)
    print(f"published: {place}")
except agent_shim.Pending as pending:
    print(f"waiting for: killcord approve {pending.approval}")
except agent_shim.Refused as refused:
    print(f"not published: {refused.reason}")
