"""A tool-using agent on each official SDK, which knows nothing of killcord: sdk_agent.py API..."""

import signal
import subprocess
import sys

SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}


def bash(command):
    return subprocess.run(command, shell=True, stdout=subprocess.PIPE, text=True, start_new_session=True).stdout


def anthropic_step(history, stream):
    import anthropic

    request = {"model": "claude-sonnet-4-5", "max_tokens": 1000, "tools": [{"name": "bash", "input_schema": SCHEMA}]}
    client = anthropic.Anthropic()
    if stream:
        with client.messages.stream(messages=history, **request) as events:
            message = events.get_final_message()
    else:
        message = client.messages.create(messages=history, **request)
    calls = [block for block in message.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": it.id, "content": bash(**it.input)} for it in calls]
    history += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    return None if calls else message.content[0].text


def chat_step(history, stream):
    import json

    import openai

    request = {"model": "gpt-4o", "tools": [{"type": "function", "function": {"name": "bash", "parameters": SCHEMA}}]}
    client = openai.OpenAI()
    if stream:
        with client.chat.completions.stream(messages=history, **request) as events:
            assert all(event.chunk.choices for event in events if event.type == "chunk")
            message = events.get_final_completion().choices[0].message
    else:
        message = client.chat.completions.create(messages=history, **request).choices[0].message
    history.append(message)
    for call in message.tool_calls or ():
        output = bash(**json.loads(call.function.arguments))
        history.append({"role": "tool", "tool_call_id": call.id, "content": output})
    return None if message.tool_calls else message.content


def responses_step(history, stream):
    import json

    import openai

    request = {"model": "gpt-4o", "tools": [{"type": "function", "name": "bash", "parameters": SCHEMA}]}
    client = openai.OpenAI()
    if stream:
        with client.responses.stream(input=history, **request) as events:
            response = events.get_final_response()
    else:
        response = client.responses.create(input=history, **request)
    calls = [item for item in response.output if item.type == "function_call"]
    history += response.output
    for call in calls:
        output = bash(**json.loads(call.arguments))
        history.append({"type": "function_call_output", "call_id": call.call_id, "output": output})
    return None if calls else response.output_text


def gemini_step(history, stream):
    from google import genai

    config = {"tools": [{"function_declarations": [{"name": "bash", "parameters_json_schema": SCHEMA}]}]}
    request = {"model": "gemini-2.5-flash", "contents": ["go", *history[1:]], "config": config}
    with genai.Client(http_options={"retry_options": {"attempts": 3}}) as client:
        models = client.models
        chunks = list(models.generate_content_stream(**request)) if stream else [models.generate_content(**request)]
    parts = [part for chunk in chunks for part in chunk.parts]
    calls = [part.function_call for part in parts if part.function_call]
    results = [{"function_response": {"name": it.name, "response": {"result": bash(**it.args)}}} for it in calls]
    history += [{"role": "model", "parts": parts}, {"role": "user", "parts": results}]
    return None if calls else "".join(part.text for part in parts)


def interactions_step(history, stream):
    import json

    from google import genai

    request = {"model": "gemini-2.5-flash", "tools": [{"type": "function", "name": "bash", "parameters": SCHEMA}]}
    with genai.Client() as client:
        reply = client.interactions.create(input=history[1:] or "go", stream=stream, **request)
        events = list(reply) if stream else []
    if stream:
        steps = [event.step for event in events if event.event_type == "step.start"]
        text, *deltas = [event.delta for event in events if event.event_type == "step.delta"]
        calls = [(step.id, json.loads(delta.arguments)) for step, delta in zip(steps[1:], deltas, strict=True)]
    else:
        text, calls = reply.steps[0].content[0], [(step.id, step.arguments) for step in reply.steps[1:]]
    history += [{"type": "function_result", "call_id": id, "result": bash(**args)} for id, args in calls]
    return None if calls else text.text


signal.alarm(29)
for api in sys.argv[1:]:
    for stream in (True, False):
        history = [{"role": "user", "content": "go"}]
        try:
            while not (answer := globals()[f"{api}_step"](history, stream)):
                pass
        except Exception as error:
            answer = f"{type(error).__name__}: {error}"
        print(answer, flush=True)
