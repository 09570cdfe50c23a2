"""python -m killcord.proxy STATE_DIR LISTENER_FD PLAN_FD"""

import os
import sys
import threading


def main() -> None:
    def exit_with_supervisor() -> None:
        os.read(0, 1)
        if loading.acquire(blocking=False):
            os._exit(0)

    # Loading takes longer than a short agent does, and `killcord run` should not have to wait for it.
    loading = threading.Lock()
    threading.Thread(target=exit_with_supervisor, daemon=True).start()
    import msgspec
    import uvloop

    from killcord.proxy.plan import Plan
    from killcord.proxy.server import serve

    listener, plan_file = map(int, sys.argv[2:])
    plan = msgspec.json.decode(os.pread(plan_file, os.fstat(plan_file).st_size, 0), type=Plan)
    loading.acquire()
    uvloop.run(serve(plan, listener))
    os._exit(0)  # Tearing down the price table would only delay the exit.


main()
