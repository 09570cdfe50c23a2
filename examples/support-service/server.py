"""Twenty conversations at once. One asks about a day with no data, and its model would ask again all night."""

import asyncio

import agent_shim

USAGE = {day: [f"{day * 3} GB"] for day in range(1, 21) if day != 13}


@agent_shim.guard("get_usage")
async def get_usage(day):
    return USAGE.get(day, [])


async def ask_model(tool_result):
    """A made-up model that never takes no for an answer. It returns its reply, or None to call the tool."""
    async with agent_shim.turn("made-up") as turn:
        await asyncio.sleep(0.01)
        turn.spent(usd=0.04)
    return f"You used {tool_result[0]}." if isinstance(tool_result, list) and tool_result else None


async def converse(day):
    result = None
    while not (reply := await ask_model(result)):
        try:
            result = await get_usage(day)
        except agent_shim.Refused as refused:
            result = refused.reason  # It is written for the model, and a better one would heed it.
    return reply


async def handle(day):
    try:
        async with agent_shim.run(f"customer {day}"):
            reply = await converse(day)
    except agent_shim.Stopped:  # killcord prints the report, and journals it.
        reply = "Sorry, I could not find that out. A person will look into it."
    print(f"to customer {day}: {reply}")


async def main():
    await asyncio.gather(*map(handle, range(1, 21)))


asyncio.run(main())
