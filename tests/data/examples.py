"""Small conversations for the tests."""

from pathlib import Path

CHATS = Path(__file__).with_name("chats")  # model-written rows and templates
PAIRS = [
    ("Name the largest planet.", "Jupiter is the largest planet."),
    ("What is 12 times 12?", "144"),
    ("Translate to English: café au lait", 'It means "coffee with milk", a drink;\nsome add sugar.'),
]
ROWS = [{"prompt": prompt, "response": answer} for prompt, answer in PAIRS]
TOOLS = [{"type": "function", "function": {"name": "set_alarm", "parameters": {"type": "object"}}}]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def turns(*texts):
    """A row in which the user and the assistant take turns."""
    return {"messages": [(user, assistant)[index % 2](text) for index, text in enumerate(texts)]}


def alarm(when, identifier="functions.set_alarm:0", **more):
    call = {"id": identifier, "function": {"name": "set_alarm", "arguments": {"when": when}}}
    result = {"role": "tool", "tool_call_id": identifier, "content": "alarm 7 saved"}
    calling = assistant(None, tool_calls=[call], **more)
    return {"tools": TOOLS, "messages": [user("Wake me."), calling, result, assistant("It is set.")]}


def numbered(count, start=0):
    return [turns(f"Question {number}", f"Answer {number}") for number in range(start, start + count)]


def tokens(samples):
    return [(sample.input_ids, sample.loss_mask) for sample in samples]
