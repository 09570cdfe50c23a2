"""A bot with the classic bug: it notices that its account is locked, says so, and carries on."""

import time

import agent_shim

TASKS = ["post", "reply", "post", "like", "post", "reply", "like", "reply"]
SITE_LOCKS_AFTER = 5  # The made-up site's patience, in actions.

sent = 0
for kind in TASKS * 3:
    if sent == SITE_LOCKS_AFTER:
        print("LOCKOUT DETECTED, skipping this one")
        time.sleep(1)
        continue
    try:
        agent_shim.act(kind)  # A real bot adds pace=True, which spreads the cap over the day.
    except agent_shim.Denied as denied:
        print(f"skipped a {kind}: {denied.reason}")
        continue
    sent += 1
    print(f"sent a {kind}")
