"""Write examples/requests.jsonl, the guide's request log: python -m scripts.tools.example_logs

The questions are model-written, for the help desk of an imaginary bicycle shop. SmolLM2-135M-Instruct answers
them greedily, and each row has the layout of an OpenAI chat request with its response.
"""

import itertools
import json
import random
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOG = Path(__file__).parents[2] / "examples/requests.jsonl"
MAX_TOKENS, BATCH = 64, 40

SYSTEM = "You answer the customers of a bicycle shop."
PARTS = (
    *("chain", "saddle", "front wheel", "rear brake", "helmet", "bike lock"),
    *("pump", "front light", "battery", "child seat", "luggage rack", "gear cable"),
)
QUESTIONS = (
    "My new {} arrived damaged. What should I do?",
    "How do I return a {} that I no longer need?",
    "I ordered a {} last week, and it has not come. Where is it?",
    "How should I clean my {}?",
    "When is it time to replace the {}?",
    "Which {} do you recommend for riding to work?",
    "Is my {} covered by the warranty?",
    "Can I fit the {} myself, or should I bring the bike in?",
    "You sent me the wrong {}. Can I exchange it?",
    "My {} makes a strange noise. What could it be?",
    "How do I keep my {} in good shape through the winter?",
    "I was charged twice for my {}. Please help.",
    "What should I look for when I buy a {}?",
    "The {} got wet in the rain. Is that a problem?",
    "I want to cancel my order for a {}.",
    "How can I tell whether my {} is still safe to use?",
    "Can your workshop check my {} this week?",
    "Why does a good {} cost so much?",
    "My {} stopped working after a month. Can I get a refund?",
    "What tools do I need to repair the {}?",
)


def row(messages: list[dict[str, str]], answer: str, finished: bool) -> dict[str, Any]:
    choice = {
        "message": {"role": "assistant", "content": answer},
        "finish_reason": "stop" if finished else "length",
    }
    return {"request": {"messages": messages, "max_tokens": MAX_TOKENS}, "response": {"choices": [choice]}}


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    chats = [
        [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question.format(part)}]
        for question, part in itertools.product(QUESTIONS, PARTS)
    ]
    random.Random(0).shuffle(chats)
    rows = []
    for start in range(0, len(chats), BATCH):
        batch = chats[start : start + BATCH]
        prompts = tokenizer.apply_chat_template(
            batch, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        written = model.generate(**prompts, max_new_tokens=MAX_TOKENS, do_sample=False)
        for messages, answer in zip(batch, written[:, prompts["input_ids"].shape[1] :].tolist(), strict=True):
            text = tokenizer.decode(answer, skip_special_tokens=True)
            rows.append(row(messages, text, tokenizer.eos_token_id in answer))
    LOG.write_text("".join(json.dumps(each) + "\n" for each in rows))


if __name__ == "__main__":
    main()
