"""What the three agents share. Each is started as `python AGENT.py JOB...`, a job being PROMPT,ROUTE,MODE."""

import json
import os
import signal
import sys

import agent_shim

signal.alarm(29)
MODEL = "gpt-4o-mini"


def lookup(day: str) -> list[str]:
    """Finds a day's usage."""
    with open("lookups", "a") as file:
        print(day, file=file)
    if day == "broken":
        raise ConnectionError("the service is down")
    return [] if day.startswith("empty") else [f"usage on {day}"]


def publish(text: str) -> str:
    """Publishes a post."""
    open("published", "w").close()
    return "ok"


def main(converse):
    """Prints each job's answer and report. The route `direct` goes round the proxy, as an explicit base URL does."""
    for prompt, route, mode in (job.split(",") for job in sys.argv[1:]):
        base_url = os.environ["DIRECT_URL" if route == "direct" else "OPENAI_BASE_URL"]
        if prompt == "runaway":
            while True:
                try:
                    converse(prompt, base_url, mode)
                except Exception as error:
                    print(repr(error), file=sys.stderr)
        try:
            with agent_shim.run() as run:
                try:
                    answer = converse(prompt, base_url, mode)
                except Exception as error:
                    answer = f"swallowed {error!r}"
        except agent_shim.Stopped:
            answer = "stopped" if "answer" not in locals() else f"stopped late: {answer}"
        print(json.dumps({"answer": answer, **run.report}), flush=True)
        del answer
